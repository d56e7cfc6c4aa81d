/*
 * Works around faults in DPDK's memif and af_packet drivers without patching DPDK.
 *
 * The dynamic linker prefers the executable's definition of a function to a library's, so the
 * drivers call the functions below, which pass everything else on unchanged. No private structure
 * of a driver is read. docs/internals/dpdk.md describes each fault.
 */
#define _GNU_SOURCE
#define ALLOW_INTERNAL_API
#define ALLOW_EXPERIMENTAL_API
#include "shim.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/if_packet.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/socket.h>

#include <rte_malloc.h>
#include <rte_memory.h>

#define ORIGINAL(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))

/* A memif socket that the interrupt thread watches: a listener or a connection. */
struct channel {
	LIST_ENTRY(channel) link;
	uint64_t id;
	const struct rte_intr_handle *handle;
	rte_intr_callback_fn handler;
	void *argument;
	/* A zero-copy client's arrays of mbuf pointers, one a ring. The driver never frees them. */
	struct array {
		struct rte_mbuf **buffers;
		size_t length;
	} arrays[2 * 256];
	size_t array_count;
};

static LIST_HEAD(, channel) channels;
static uint64_t last_channel;
static sl_memif_hook hook;

/* The control message that the last handler was called for, as the memif protocol lays it out. */
enum { DISCONNECT = 8 };
static uint64_t message_channel;
static struct __attribute__((packed)) {
	uint16_t type;
	uint32_t code;
	char reason[96];
	char terminator;
} message;

/* The argument of the memif handler that this thread is in. */
static __thread void *handling;
static __thread struct rte_intr_handle *last_handle;

static bool is_memif(rte_intr_callback_fn handler)
{
	Dl_info info;

	return hook != NULL && dladdr((void *)handler, &info) && strstr(info.dli_fname, "net_memif");
}

static struct channel *find_channel(const void *argument)
{
	struct channel *channel;

	LIST_FOREACH(channel, &channels, link)
		if (channel->argument == argument)
			break;
	return channel;
}

static void forget_channel(struct channel *channel)
{
	if (channel == NULL)
		return;
	for (size_t i = 0; i < channel->array_count; i++)
		rte_free(channel->arrays[i].buffers);
	LIST_REMOVE(channel, link);
	free(channel);
}

static void run_handler(void *argument)
{
	struct channel *channel = find_channel(argument);

	if (channel == NULL)
		return;
	memset(&message, 0, sizeof(message));
	message_channel = channel->id;
	recv(rte_intr_fd_get(channel->handle), &message, sizeof(message) - 1,
	     MSG_PEEK | MSG_DONTWAIT);
	handling = argument;
	channel->handler(argument);
	handling = NULL;
}

static void guarded_handler(void *argument)
{
	hook(run_handler, argument);
}

int rte_intr_callback_register(const struct rte_intr_handle *handle, rte_intr_callback_fn handler,
			       void *argument)
{
	if (!is_memif(handler))
		return ORIGINAL(rte_intr_callback_register)(handle, handler, argument);

	struct channel *channel = malloc(sizeof(*channel));
	if (channel == NULL)
		return -ENOMEM;
	*channel = (struct channel){
		.id = ++last_channel, .handle = handle, .handler = handler, .argument = argument};
	LIST_INSERT_HEAD(&channels, channel, link);

	int result = ORIGINAL(rte_intr_callback_register)(handle, guarded_handler, argument);
	if (result < 0)
		forget_channel(channel);
	return result;
}

/* What to unregister in place of `handler`. The driver unregisters only to disconnect. */
static rte_intr_callback_fn retire(rte_intr_callback_fn handler, void *argument)
{
	if (!is_memif(handler))
		return handler;
	forget_channel(find_channel(argument));
	return guarded_handler;
}

int rte_intr_callback_unregister(const struct rte_intr_handle *handle, rte_intr_callback_fn handler,
				 void *argument)
{
	return ORIGINAL(rte_intr_callback_unregister)(handle, retire(handler, argument), argument);
}

int rte_intr_callback_unregister_pending(const struct rte_intr_handle *handle,
					 rte_intr_callback_fn handler, void *argument,
					 rte_intr_unregister_callback_fn done)
{
	return ORIGINAL(rte_intr_callback_unregister_pending)(handle, retire(handler, argument),
							      argument, done);
}

/* A server whose greeting fails frees the new channel, but leaves its handler registered. */
void rte_intr_instance_free(struct rte_intr_handle *handle)
{
	struct channel *newest = handling != NULL ? LIST_FIRST(&channels) : NULL;

	if (newest != NULL && newest->handle == handle)
		rte_intr_callback_unregister(handle, newest->handler, newest->argument);
	ORIGINAL(rte_intr_instance_free)(handle);
}

/* A queue's handle has a descriptor exactly while the peer has given that queue a ring. */
struct rte_intr_handle *rte_intr_instance_alloc(uint32_t flags)
{
	return last_handle = ORIGINAL(rte_intr_instance_alloc)(flags);
}

/* A zero-copy client closes this descriptor, which EAL needs for the next connection. */
int rte_memseg_get_fd(const struct rte_memseg *segment)
{
	int fd = ORIGINAL(rte_memseg_get_fd)(segment);

	return handling != NULL && fd >= 0 ? fcntl(fd, F_DUPFD_CLOEXEC, 3) : fd;
}

void *rte_zmalloc(const char *type, size_t size, unsigned int align)
{
	void *memory = rte_zmalloc_socket(type, size, align, SOCKET_ID_ANY);

	if (handling != NULL && memory != NULL && type != NULL && strcmp(type, "bufs") == 0) {
		struct channel *channel = find_channel(handling);

		if (channel != NULL && channel->array_count < RTE_DIM(channel->arrays))
			channel->arrays[channel->array_count++] =
				(struct array){memory, size / sizeof(struct rte_mbuf *)};
	}
	return memory;
}

/* af_packet only sends: dataplane/src/dpdk/kernel_rx.rs receives in its place. */
int setsockopt(int fd, int level, int name, const void *value, socklen_t length)
{
	static struct sock_filter nothing = BPF_STMT(BPF_RET, 0);
	const struct sock_fprog deaf = {.len = 1, .filter = &nothing};
	uint32_t fanout;

	if (level == SOL_PACKET && name == PACKET_TX_RING &&
	    ORIGINAL(setsockopt)(fd, SOL_SOCKET, SO_ATTACH_FILTER, &deaf, sizeof(deaf)) < 0)
		return -1;
	/* The kernel would reassemble IPv4 fragments before it runs the filter. */
	if (level == SOL_PACKET && name == PACKET_FANOUT && length == sizeof(fanout)) {
		memcpy(&fanout, value, sizeof(fanout));
		fanout &= ~((uint32_t)PACKET_FANOUT_FLAG_DEFRAG << 16);
		value = &fanout;
	}
	return ORIGINAL(setsockopt)(fd, level, name, value, length);
}

bool sl_memif_guard(sl_memif_hook new_hook)
{
	hook = new_hook;
	return dlsym(RTLD_DEFAULT, "rte_intr_callback_register") !=
	       (void *)ORIGINAL(rte_intr_callback_register);
}

uint64_t sl_memif_last_channel(void)
{
	return last_channel;
}

bool sl_memif_channel_is_open(uint64_t id)
{
	struct channel *channel;

	LIST_FOREACH(channel, &channels, link)
		if (channel->id == id)
			return true;
	return false;
}

const char *sl_memif_farewell(uint64_t channel)
{
	return channel == message_channel && message.type == DISCONNECT ? message.reason : NULL;
}

void sl_memif_each_buffer(void (*show)(struct rte_mbuf *buffer, void *argument), void *argument)
{
	struct channel *channel;

	LIST_FOREACH(channel, &channels, link)
		for (size_t i = 0; i < channel->array_count; i++)
			for (size_t slot = 0; slot < channel->arrays[i].length; slot++)
				if (channel->arrays[i].buffers[slot] != NULL)
					show(channel->arrays[i].buffers[slot], argument);
}

const struct rte_intr_handle *sl_memif_last_queue(void)
{
	return last_handle;
}

bool sl_memif_queue_has_ring(const struct rte_intr_handle *queue)
{
	return rte_intr_fd_get(queue) >= 0;
}
