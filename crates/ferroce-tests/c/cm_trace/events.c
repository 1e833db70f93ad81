/* Waiting for events, and for their absence. */
#include <poll.h>

#include "trace.h"

enum { EVENT_WAIT_MS = 8000, QUIET_MS = 30 };

static bool readable(struct rdma_event_channel *channel, int wait_ms)
{
	return poll(&(struct pollfd){ .fd = channel->fd, .events = POLLIN }, 1, wait_ms) == 1;
}

void await_event(struct rdma_event_channel *channel)
{
	if (readable(channel, EVENT_WAIT_MS))
		return;
	say("STOPPED: no event came");
	exit(1);
}

static struct rdma_cm_event *read_event(Id *id)
{
	struct rdma_cm_event *next;
	await_event(id->channel);
	MUST(rdma_get_cm_event(id->channel, &next));
	return next;
}

static Id *acknowledge(struct rdma_cm_event *taken)
{
	Id *id = taken->id;
	if (taken->event == RDMA_CM_EVENT_CONNECT_REQUEST)
		id->context = "server";
	MUST(rdma_ack_cm_event(taken));
	return id;
}

struct rdma_cm_event *take_event(Id *id)
{
	struct rdma_cm_event *next = read_event(id);
	show_event(next);
	return next;
}

Id *event(Id *id)
{
	return acknowledge(take_event(id));
}

Id *expect(Id *id, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *next = read_event(id);
	if (next->event != type) {
		show_event(next);
		say("STOPPED: expected %s", rdma_event_str(type));
		exit(1);
	}
	return acknowledge(next);
}

/* Messages keep their order, so what was sent before this refused request has arrived after it. */
void settle(void)
{
	Id *probe = new_id("probe", RDMA_PS_TCP);
	resolve(probe, ipv4, UNUSED_PORT);
	MUST(rdma_connect(probe, &(Param){ .qp_num = 0xabcdef }));
	expect(probe, RDMA_CM_EVENT_REJECTED);
	MUST(rdma_destroy_id(probe));
	usleep(QUIET_MS * 1000);
}

void pending(Id *id)
{
	settle();
	while (readable(id->channel, 0))
		event(id);
	say("%s: no more events", (char *)id->context);
}
