/* What bindgen can't take from DPDK's headers: macros, inline functions and field offsets. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include <rte_alarm.h>
#include <rte_cycles.h>
#include <rte_dev.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_ethdev.h>
#include <rte_interrupts.h>
#include <rte_mbuf.h>
#include <rte_ring.h>

/* Offsets, because releases move these fields in and out of anonymous unions. */
static const size_t SL_MBUF_BUF_ADDR = offsetof(struct rte_mbuf, buf_addr);
static const size_t SL_MBUF_DATA_OFF = offsetof(struct rte_mbuf, data_off);
static const size_t SL_MBUF_DATA_LEN = offsetof(struct rte_mbuf, data_len);
static const size_t SL_MBUF_PKT_LEN = offsetof(struct rte_mbuf, pkt_len);
static const size_t SL_MBUF_NEXT = offsetof(struct rte_mbuf, next);
static const size_t SL_MBUF_POOL = offsetof(struct rte_mbuf, pool);
static const uint16_t SL_HEADROOM = RTE_PKTMBUF_HEADROOM;

static const uint64_t SL_TX_FAST_FREE = RTE_ETH_TX_OFFLOAD_MBUF_FAST_FREE;
static const uint64_t SL_RSS_FLOWS = RTE_ETH_RSS_IP | RTE_ETH_RSS_TCP | RTE_ETH_RSS_UDP;
static const uint64_t SL_RSS_SCTP = RTE_ETH_RSS_SCTP;
static const uint64_t SL_RX_VLAN_FILTER = RTE_ETH_RX_OFFLOAD_VLAN_FILTER;
static const uint32_t SL_LINK_INTERRUPT = RTE_ETH_DEV_INTR_LSC;

int sl_errno(void);
uint64_t sl_cycles(void);
/* Sends DPDK's log to `sink`, a line a call, on the thread that logged. */
void sl_log_to(void (*sink)(uint32_t level, const char *text, size_t length));

bool sl_link_is_up(uint16_t port);
uint16_t sl_rx_burst(uint16_t port, uint16_t queue, struct rte_mbuf **packets, uint16_t count);
uint16_t sl_tx_burst(uint16_t port, uint16_t queue, struct rte_mbuf **packets, uint16_t count);
/* From now on, packets from this queue get back the VLAN tags that the device has stripped. */
bool sl_restore_vlan_tags(uint16_t port, uint16_t queue);

/* A ring in ordinary memory for any producers and consumers. `slots` is a power of two. */
struct rte_ring *sl_ring_new(uint32_t slots);
uint32_t sl_ring_count(const struct rte_ring *ring);
uint32_t sl_ring_push(struct rte_ring *ring, struct rte_mbuf **packets, uint32_t count);
uint32_t sl_ring_pop(struct rte_ring *ring, struct rte_mbuf **packets, uint32_t count);

/* One segment of `length` bytes, or NULL. */
struct rte_mbuf *sl_mbuf_alloc(struct rte_mempool *pool, uint16_t length);
void sl_mbuf_free(struct rte_mbuf *packet);
void sl_mbuf_truncate(struct rte_mbuf *packet, uint32_t length);

/*
 * Makes every buffer free again, but for those that a connected zero-copy client may have. Nothing
 * else may hold one, or use the pool or the memif driver meanwhile.
 */
void sl_pool_reclaim(struct rte_mempool *pool);
/* Whether the pool lies in the one region that zero-copy memif can address. */
bool sl_pool_in_first_region(struct rte_mempool *pool);

/* guard.c. Calls into the memif driver and the calls below must not overlap. */

typedef void (*sl_memif_hook)(rte_intr_callback_fn handler, void *argument);
/* Has `hook` run each of the memif driver's handlers. False if the linker left the guard out. */
bool sl_memif_guard(sl_memif_hook hook);
/* Names the control channel that was opened last. */
uint64_t sl_memif_last_channel(void);
bool sl_memif_channel_is_open(uint64_t channel);
/* The reason that the peer gave, if the last handler was for its hanging up on `channel`. */
const char *sl_memif_farewell(uint64_t channel);
/* Shows every buffer that a connected zero-copy client has in its rings, and some that it had. */
void sl_memif_each_buffer(void (*show)(struct rte_mbuf *buffer, void *argument), void *argument);
/* The interrupt handle of the queue that this thread set up last. */
const struct rte_intr_handle *sl_memif_last_queue(void);
bool sl_memif_queue_has_ring(const struct rte_intr_handle *queue);
