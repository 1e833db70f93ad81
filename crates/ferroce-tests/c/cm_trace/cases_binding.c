/* Which addresses and ports an id may take, and which requests a listener then gets. */
#include <infiniband/ib.h>

#include "trace.h"

enum { PLAIN, REUSE, AFONLY };

static Id *try_bind(const char *address, int port, int option)
{
	Id *id = new_id("id", RDMA_PS_TCP);
	if (option != PLAIN)
		MUST(set_int(id, option == REUSE ? RDMA_OPTION_ID_REUSEADDR : RDMA_OPTION_ID_AFONLY, 1));
	printf("%s: ", address_text(at(address, port)));
	CALL(rdma_bind_addr(id, at(address, port)));
	return id;
}

CASE(bind_specific) { show_id(try_bind(ipv4, PORT, PLAIN)); }
CASE(bind_specific_ipv6) { show_id(try_bind(ipv6, PORT, PLAIN)); }
CASE(bind_wildcard) { show_id(try_bind("0.0.0.0", PORT, PLAIN)); }
CASE(bind_wildcard_ipv6) { show_id(try_bind("::", PORT, PLAIN)); }
CASE(bind_ephemeral) { show_id(try_bind(ipv4, 0, PLAIN)); }
CASE(bind_link_local) { show_id(try_bind(link_local(), PORT, PLAIN)); }

CASE(bind_link_local_without_scope)
{
	try_bind(strtok(strdup(link_local()), "%"), PORT, PLAIN);
}

CASE(bind_foreign_address)
{
	try_bind("2001:db8::1", PORT, PLAIN);
	Id *id = try_bind("192.0.2.1", PORT, PLAIN);
	CALL(rdma_bind_addr(id, at(ipv4, PORT)));
}

CASE(bind_unknown_family)
{
	struct sockaddr_storage address = { .ss_family = AF_UNIX };
	CALL(rdma_bind_addr(new_id("id", RDMA_PS_TCP), (struct sockaddr *)&address));
}

CASE(bind_privileged_port)
{
	try_bind(ipv4, 1023, PLAIN);
	try_bind(ipv4, 1024, PLAIN);
}

static void bind_both(const char *first, int first_option, const char *second, int second_option)
{
	try_bind(first, PORT, first_option);
	try_bind(second, PORT, second_option);
}

CASE(bind_same_address) { bind_both(ipv4, PLAIN, ipv4, PLAIN); }
CASE(bind_two_addresses) { bind_both(ipv4, PLAIN, ipv6, PLAIN); }
CASE(bind_wildcard_first) { bind_both("0.0.0.0", PLAIN, ipv4, PLAIN); }
CASE(bind_wildcard_second) { bind_both(ipv4, PLAIN, "0.0.0.0", PLAIN); }
CASE(bind_wildcard_twice) { bind_both("0.0.0.0", PLAIN, "0.0.0.0", PLAIN); }
CASE(bind_both_wildcards) { bind_both("0.0.0.0", PLAIN, "::", PLAIN); }
CASE(bind_both_wildcards_afonly) { bind_both("0.0.0.0", PLAIN, "::", AFONLY); }
CASE(bind_wildcard_and_other_family) { bind_both("0.0.0.0", PLAIN, ipv6, PLAIN); }
CASE(bind_reuse_by_both) { bind_both(ipv4, REUSE, ipv4, REUSE); }
CASE(bind_reuse_by_first) { bind_both(ipv4, REUSE, ipv4, PLAIN); }
CASE(bind_reuse_by_second) { bind_both(ipv4, PLAIN, ipv4, REUSE); }
CASE(bind_reuse_with_wildcard) { bind_both("0.0.0.0", REUSE, ipv4, REUSE); }

CASE(bind_reuse_then_listen)
{
	Id *first = try_bind(ipv4, PORT, REUSE), *second = try_bind(ipv4, PORT, REUSE);
	CALL(rdma_listen(first, 0));
	MUST(rdma_destroy_id(second));
	CALL(rdma_listen(first, 0));
	try_bind(ipv4, PORT, REUSE);
}

CASE(bind_after_destroy)
{
	MUST(rdma_destroy_id(listening(RDMA_PS_TCP, ipv4, PORT)));
	try_bind(ipv4, PORT, PLAIN);
}

CASE(bind_ephemeral_port_is_taken)
{
	Id *first = bound("first", RDMA_PS_TCP, ipv4, 0), *second = bound("second", RDMA_PS_TCP, ipv4, 0);
	FACT(rdma_get_src_port(first) == rdma_get_src_port(second));
	try_bind(ipv4, ntohs(rdma_get_src_port(first)), PLAIN);
}

CASE(bind_ephemeral_port_is_taken_from_other_processes)
{
	int there[2], back[2], port = 0;
	MUST(pipe(there) || pipe(back));
	if (!fork()) {
		close(there[1]);
		port = ntohs(rdma_get_src_port(bound("holder", RDMA_PS_TCP, ipv4, 0)));
		_exit(write(back[1], &port, sizeof port) < 0 || read(there[0], &port, 1));
	}
	MUST(read(back[0], &port, sizeof port) != sizeof port);
	try_bind(ipv4, port, PLAIN);
	try_bind("0.0.0.0", port, PLAIN);
	close(there[1]);
}

CASE(bind_ephemeral_ports_seldom_repeat)
{
	static char seen[65536];
	int repeats = 0;
	for (int i = 0; i < 500; i++) {
		Id *id;
		MUST(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP) || rdma_bind_addr(id, at("0.0.0.0", 0)));
		repeats += seen[rdma_get_src_port(id)]++ > 0;
		MUST(rdma_destroy_id(id));
	}
	FACT(repeats < 250);
}

static Id *bind_ib(enum rdma_port_space space, uint8_t last_of_gid, uint64_t service, uint64_t mask)
{
	struct sockaddr_ib address = { .sib_family = AF_IB, .sib_sid = htobe64(service), .sib_sid_mask = htobe64(mask) };
	Id *id = new_id("id", space);
	address.sib_addr.sib_addr8[15] = last_of_gid;
	if (!CALL(rdma_bind_addr(id, (struct sockaddr *)&address))) {
		memcpy(&address, rdma_get_local_addr(id), sizeof address);
		say("family %d, space %#lx, mask %#lx", address.sib_family, be64toh(address.sib_sid) >> 16, be64toh(address.sib_sid_mask));
		FACT(ntohs(rdma_get_src_port(id)) == (uint16_t)service);
		FACT(id->verbs);
	}
	return id;
}

CASE(bind_ib_wildcard)
{
	bind_ib(RDMA_PS_IB, 0, RDMA_IB_IP_PS_TCP, RDMA_IB_IP_PS_MASK);
	bind_ib(RDMA_PS_IB, 1, 0, 0);
	bind_ib(RDMA_PS_IB, 9, 0, 0);
	bind_ib(RDMA_PS_TCP, 0, RDMA_IB_IP_PS_UDP, RDMA_IB_IP_PS_MASK);
	Id *listener = bind_ib(RDMA_PS_TCP, 0, RDMA_IB_IP_PS_TCP | PORT, ~0ul);
	CALL(rdma_listen(listener, 1));
	bind_ib(RDMA_PS_TCP, 0, RDMA_IB_IP_PS_TCP | PORT, ~0ul);
	try_bind(ipv4, PORT, PLAIN);
	Id *client = routed(RDMA_PS_TCP, ipv4, PORT);
	MUST(rdma_connect(client, with_data(0)));
	pending(listener);
	pending(client);
}

CASE(bind_port_spaces_are_apart)
{
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	MUST(bind(fd, at(ipv4, PORT), sizeof(struct sockaddr_in)));
	CALL(rdma_bind_addr(new_id("id", RDMA_PS_TCP), at(ipv4, PORT)));
	CALL(rdma_bind_addr(new_id("id", RDMA_PS_UDP), at(ipv4, PORT)));
	CALL(rdma_bind_addr(new_id("id", RDMA_PS_IB), at(ipv4, PORT)));
}

static void knock(Id *listener, const char *address)
{
	Id *client = routed(RDMA_PS_TCP, address, ntohs(rdma_get_src_port(listener)));
	MUST(rdma_connect(client, with_data(0)));
	pending(listener);
	pending(client);
}

static void knock_in_both_families(Id *listener)
{
	MUST(rdma_listen(listener, 0));
	knock(listener, ipv4);
	knock(listener, ipv6);
}

CASE(listen_ipv4_wildcard) { knock_in_both_families(try_bind("0.0.0.0", PORT, PLAIN)); }
CASE(listen_ipv6_wildcard) { knock_in_both_families(try_bind("::", PORT, PLAIN)); }
CASE(listen_ipv6_wildcard_afonly) { knock_in_both_families(try_bind("::", PORT, AFONLY)); }
CASE(listen_on_loopback) { knock(listening(RDMA_PS_TCP, "127.0.0.1", PORT), ipv4); }

CASE(listen_unbound)
{
	Id *listener = new_id("listener", RDMA_PS_TCP);
	CALL(rdma_listen(listener, 0));
	show_id(listener);
	knock(listener, ipv4);
}

CASE(listen_one_port_at_two_addresses)
{
	Id *four = listening(RDMA_PS_TCP, ipv4, PORT), *six = listening(RDMA_PS_TCP, ipv6, PORT);
	four->context = "four";
	six->context = "six";
	knock(six, ipv6);
	knock(four, ipv4);
	pending(six);
}
