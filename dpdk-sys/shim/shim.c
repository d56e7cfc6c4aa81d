#define _GNU_SOURCE
#include "shim.h"

#include <stdio.h>
#include <stdlib.h>

#include <rte_log.h>
#include <rte_memory.h>

int sl_errno(void)
{
	return rte_errno;
}

uint64_t sl_cycles(void)
{
	return rte_rdtsc();
}

static void (*log_sink)(uint32_t level, const char *text, size_t length);

static ssize_t write_log(void *cookie __rte_unused, const char *text, size_t length)
{
	log_sink(rte_log_cur_msg_loglevel(), text, length);
	return length;
}

void sl_log_to(void (*sink)(uint32_t level, const char *text, size_t length))
{
	log_sink = sink;
	rte_openlog_stream(fopencookie(NULL, "w", (cookie_io_functions_t){.write = write_log}));
}

bool sl_link_is_up(uint16_t port)
{
	struct rte_eth_link link;

	return rte_eth_link_get_nowait(port, &link) == 0 && link.link_status == RTE_ETH_LINK_UP;
}

uint16_t sl_rx_burst(uint16_t port, uint16_t queue, struct rte_mbuf **packets, uint16_t count)
{
	return rte_eth_rx_burst(port, queue, packets, count);
}

uint16_t sl_tx_burst(uint16_t port, uint16_t queue, struct rte_mbuf **packets, uint16_t count)
{
	return rte_eth_tx_burst(port, queue, packets, count);
}

static uint16_t restore_tags(uint16_t port __rte_unused, uint16_t queue __rte_unused,
			     struct rte_mbuf **packets, uint16_t count, uint16_t most __rte_unused,
			     void *unused __rte_unused)
{
	/* A packet without headroom stays untagged, and is counted as of another network. */
	for (uint16_t i = 0; i < count; i++)
		if (packets[i]->ol_flags & RTE_MBUF_F_RX_VLAN_STRIPPED)
			rte_vlan_insert(&packets[i]);
	return count;
}

bool sl_restore_vlan_tags(uint16_t port, uint16_t queue)
{
	return rte_eth_add_rx_callback(port, queue, restore_tags, NULL) != NULL;
}

struct rte_ring *sl_ring_new(uint32_t slots)
{
	struct rte_ring *ring = aligned_alloc(RTE_CACHE_LINE_SIZE, rte_ring_get_memsize(slots));

	if (ring != NULL)
		rte_ring_init(ring, "", slots, 0);
	return ring;
}

uint32_t sl_ring_count(const struct rte_ring *ring)
{
	return rte_ring_count(ring);
}

uint32_t sl_ring_push(struct rte_ring *ring, struct rte_mbuf **packets, uint32_t count)
{
	return rte_ring_mp_enqueue_burst(ring, (void **)packets, count, NULL);
}

uint32_t sl_ring_pop(struct rte_ring *ring, struct rte_mbuf **packets, uint32_t count)
{
	return rte_ring_mc_dequeue_burst(ring, (void **)packets, count, NULL);
}

struct rte_mbuf *sl_mbuf_alloc(struct rte_mempool *pool, uint16_t length)
{
	struct rte_mbuf *packet = rte_pktmbuf_alloc(pool);

	if (packet != NULL && rte_pktmbuf_append(packet, length) == NULL) {
		rte_pktmbuf_free(packet);
		return NULL;
	}
	return packet;
}

void sl_mbuf_free(struct rte_mbuf *packet)
{
	rte_pktmbuf_free(packet);
}

void sl_mbuf_truncate(struct rte_mbuf *packet, uint32_t length)
{
	struct rte_mbuf *last = packet;

	packet->pkt_len = length;
	packet->nb_segs = 1;
	while (length > last->data_len && last->next != NULL) {
		length -= last->data_len;
		last = last->next;
		packet->nb_segs++;
	}
	last->data_len = RTE_MIN(length, last->data_len);
	rte_pktmbuf_free(last->next);
	last->next = NULL;
}

/* While a pool is reclaimed, a buffer's unused hash says whether to leave it where it is. */
static void unmark(struct rte_mempool *pool __rte_unused, void *unused __rte_unused, void *object,
		   unsigned int index __rte_unused)
{
	((struct rte_mbuf *)object)->hash.usr = false;
}

static void mark(struct rte_mbuf *buffer, void *pool)
{
	if (buffer->pool == pool)
		buffer->hash.usr = true;
}

static void put_back(struct rte_mempool *pool, void *unused __rte_unused, void *object,
		     unsigned int index)
{
	if (((struct rte_mbuf *)object)->hash.usr)
		return;
	rte_pktmbuf_init(pool, NULL, object, index);
	rte_mempool_generic_put(pool, &object, 1, NULL);
}

void sl_pool_reclaim(struct rte_mempool *pool)
{
	void *object;

	rte_mempool_obj_iter(pool, unmark, NULL);
	sl_memif_each_buffer(mark, pool);
	for (unsigned int lcore = 0; lcore < RTE_MAX_LCORE; lcore++)
		rte_mempool_cache_flush(rte_mempool_default_cache(pool, lcore), pool);
	while (rte_mempool_generic_get(pool, &object, 1, NULL) == 0)
		unmark(pool, NULL, object, 0);
	rte_mempool_obj_iter(pool, put_back, NULL);
}

struct region {
	char *start, *end;
};

/* The memif driver takes a region to start at its list's base and to have no holes. */
static int grow_region(const struct rte_memseg_list *list, const struct rte_memseg *segment,
		       void *argument)
{
	struct region *region = argument;

	if (region->start == NULL)
		region->start = region->end = list->base_va;
	if (list->base_va != region->start || segment->addr != region->end)
		return 1;
	region->end += segment->len;
	return 0;
}

bool sl_pool_in_first_region(struct rte_mempool *pool)
{
	struct region region = {0};
	struct rte_mempool_memhdr *chunk;

	rte_memseg_walk(grow_region, &region);
	STAILQ_FOREACH(chunk, &pool->mem_list, next) {
		char *start = chunk->addr;

		if (start < region.start || start + chunk->len > region.end ||
		    start + chunk->len - region.start > UINT32_MAX)
			return false;
	}
	return true;
}
