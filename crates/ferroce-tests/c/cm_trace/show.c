/* Prints results and objects, with names in place of the numbers that differ between runs. */
#include <stdarg.h>

#include "trace.h"

enum { FIRST_EPHEMERAL_PORT = 32768, MAX_QPS = 64 };

static struct { uint32_t number; const char *name; } qps[MAX_QPS];
static int qp_count;

/* The result is never freed: a case is a short process. */
__attribute__((format(printf, 1, 2))) static const char *text(const char *format, ...)
{
	char *result;
	va_list values;
	va_start(values, format);
	if (vasprintf(&result, format, values) < 0)
		abort();
	va_end(values);
	return result;
}

void say(const char *format, ...)
{
	va_list values;
	va_start(values, format);
	vprintf(format, values);
	va_end(values);
	putchar('\n');
}

static const char *error_name(int number)
{
	return strerrorname_np(number) ?: text("errno %d", number);
}

int show_result(const char *call, int result)
{
	if (result == -1)
		say("%s -> %s", call, error_name(errno));
	else
		say("%s -> %d", call, result);
	return result;
}

void require(const char *call, int result)
{
	if (!result)
		return;
	say("STOPPED: %s -> %d, %s", call, result, error_name(errno));
	exit(1);
}

void name_qp(const struct ibv_qp *qp, const char *name)
{
	MUST(qp_count == MAX_QPS);
	qps[qp_count].number = qp->qp_num;
	qps[qp_count++].name = name;
}

const char *qp_name(uint32_t number)
{
	for (int i = qp_count - 1; i >= 0; i--)
		if (qps[i].number == number)
			return qps[i].name;
	return text("%#x", number);
}

const char *gid_text(const void *gid)
{
	char shown[INET6_ADDRSTRLEN];
	inet_ntop(AF_INET6, gid, shown, sizeof shown);
	return strncmp(shown, "fe80:", 5) ? text("%s", shown) : "link-local";
}

const char *address_text(const struct sockaddr *address)
{
	const struct sockaddr_in *four = (const void *)address;
	const struct sockaddr_in6 *six = (const void *)address;
	int number = ntohs(four->sin_port);
	const char *port = number >= FIRST_EPHEMERAL_PORT ? "ephemeral" : text("%d", number);
	if (address->sa_family == AF_INET)
		return text("%s:%s", inet_ntoa(four->sin_addr), port);
	if (address->sa_family == AF_INET6)
		return text("[%s%s]:%s", gid_text(&six->sin6_addr), six->sin6_scope_id ? "%scope" : "", port);
	return text("family %d", address->sa_family);
}

/* Says how much of pattern() starts the data, and whether zeros fill the rest. */
static const char *data_text(const uint8_t *data, int length)
{
	int same = 0, end;
	if (!data)
		return text("null/%d", length);
	while (same < length && data[same] == pattern()[same])
		same++;
	for (end = same; end < length && !data[end]; end++)
		;
	return text("%d%s/%d", same, end == length ? "" : "+junk", length);
}

static const char *depth_text(Id *id, int depth)
{
	struct ibv_device_attr device;
	if (id->verbs && !ibv_query_device(id->verbs, &device) && depth == device.max_qp_rd_atom)
		return "max";
	return text("%d", depth);
}

static const char *handle_text(const struct ibv_ah_attr *handle)
{
	return text("global=%d dgid=%s hops=%d class=%d sl=%d port=%d", handle->is_global,
		    gid_text(&handle->grh.dgid), handle->grh.hop_limit, handle->grh.traffic_class,
		    handle->sl, handle->port_num);
}

void show_event(const struct rdma_cm_event *event)
{
	const Param *conn = &event->param.conn;
	const struct rdma_ud_param *ud = &event->param.ud;
	enum rdma_cm_event_type type = event->event;
	bool multicast = type == RDMA_CM_EVENT_MULTICAST_JOIN || type == RDMA_CM_EVENT_MULTICAST_ERROR;
	bool handshake = type == RDMA_CM_EVENT_CONNECT_REQUEST || type == RDMA_CM_EVENT_ESTABLISHED ||
			 type == RDMA_CM_EVENT_CONNECT_RESPONSE;

	printf("%s: %s status=%d", (char *)event->id->context,
	       rdma_event_str(type) + strlen("RDMA_CM_EVENT_"), event->status);
	if (multicast)
		printf(" context=%s", ud->private_data ? (const char *)ud->private_data : "null");
	else
		printf(" data=%s", data_text(conn->private_data, conn->private_data_len));
	if (event->listen_id)
		printf(" listen_id=%s", (char *)event->listen_id->context);
	if (event->id->qp_type != IBV_QPT_UD && handshake)
		printf(" responder=%s initiator=%s flow=%d retry=%d rnr=%d srq=%d qp=%s",
		       depth_text(event->id, conn->responder_resources),
		       depth_text(event->id, conn->initiator_depth), conn->flow_control, conn->retry_count,
		       conn->rnr_retry_count, conn->srq, qp_name(conn->qp_num));
	else if (type == RDMA_CM_EVENT_ESTABLISHED || type == RDMA_CM_EVENT_MULTICAST_JOIN)
		printf(" qp=%s qkey=%#x %s", qp_name(ud->qp_num), ud->qkey, handle_text(&ud->ah_attr));
	putchar('\n');
}

void show_id(Id *id)
{
	const struct rdma_ib_addr *ib = &id->route.addr.addr.ibaddr;
	say("%s: space=%#x type=%d device=%s port=%d local=%s peer=%s sgid=%s dgid=%s pkey=%#x paths=%d",
	    (char *)id->context, id->ps, id->qp_type, id->verbs ? "yes" : "no", id->port_num,
	    address_text(rdma_get_local_addr(id)), address_text(rdma_get_peer_addr(id)),
	    gid_text(&ib->sgid), gid_text(&ib->dgid), ntohs(ib->pkey), id->route.num_paths);
}

void show_path(Id *id)
{
	const struct ibv_sa_path_rec *path = id->route.path_rec;
	MUST(id->route.num_paths < 1);
	say("%s: path sgid=%s dgid=%s pkey=%#x mtu=%d hops=%d class=%d sl=%d lifetime=%d reversible=%d",
	    (char *)id->context, gid_text(&path->sgid), gid_text(&path->dgid), ntohs(path->pkey), path->mtu,
	    path->hop_limit, path->traffic_class, path->sl, path->packet_life_time, !!path->reversible);
}

static const char *state_name(enum ibv_qp_state state)
{
	static const char *names[] = { "RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR" };
	return state <= IBV_QPS_ERR ? names[state] : "unknown";
}

static struct ibv_qp_attr query(Id *id)
{
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	MUST(ibv_query_qp(id->qp, &attr, (IBV_QP_DEST_QPN << 1) - 1, &init));
	return attr;
}

void show_state(Id *id)
{
	say("%s: QP in %s", (char *)id->context, state_name(query(id).qp_state));
}

static void show_attributes(Id *id, const struct ibv_qp_attr *attr, int mask)
{
	if (mask & IBV_QP_ACCESS_FLAGS)
		printf(" access=%#x", attr->qp_access_flags & 0xf);
	if (mask & IBV_QP_PKEY_INDEX)
		printf(" pkey_index=%d", attr->pkey_index);
	if (mask & IBV_QP_PORT)
		printf(" port=%d", attr->port_num);
	if (mask & IBV_QP_QKEY)
		printf(" qkey=%#x", attr->qkey);
	if (mask & IBV_QP_PATH_MTU)
		printf(" mtu=%d", attr->path_mtu);
	if (mask & IBV_QP_DEST_QPN)
		printf(" peer=%s", qp_name(attr->dest_qp_num));
	if (mask & IBV_QP_TIMEOUT)
		printf(" timeout=%d", attr->timeout);
	if (mask & IBV_QP_RETRY_CNT)
		printf(" retry=%d", attr->retry_cnt);
	if (mask & IBV_QP_RNR_RETRY)
		printf(" rnr=%d", attr->rnr_retry);
	if (mask & IBV_QP_MIN_RNR_TIMER)
		printf(" rnr_timer=%d", attr->min_rnr_timer);
	if (mask & IBV_QP_MAX_QP_RD_ATOMIC)
		printf(" initiator=%s", depth_text(id, attr->max_rd_atomic));
	if (mask & IBV_QP_MAX_DEST_RD_ATOMIC)
		printf(" responder=%s", depth_text(id, attr->max_dest_rd_atomic));
	if (mask & IBV_QP_AV)
		printf(" (%s)", handle_text(&attr->ah_attr));
	putchar('\n');
}

/* Only what the QP's type and state give a meaning to. */
void show_qp(Id *id)
{
	struct ibv_qp_attr attr = query(id);
	int mask = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
	if (id->qp_type == IBV_QPT_UD)
		mask |= IBV_QP_QKEY;
	else
		mask |= attr.qp_state == IBV_QPS_RTS ? ~IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
	printf("%s: QP in %s", (char *)id->context, state_name(attr.qp_state));
	show_attributes(id, &attr, mask);
}

void show_qp_attributes(Id *id, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = { .qp_state = state };
	int mask = 0, result = rdma_init_qp_attr(id, &attr, &mask), error = errno;
	printf("%s: attributes for %s", (char *)id->context, state_name(state));
	if (result) {
		say(" -> %s", error_name(error));
		return;
	}
	printf(" mask=%#x", mask);
	show_attributes(id, &attr, mask);
}
