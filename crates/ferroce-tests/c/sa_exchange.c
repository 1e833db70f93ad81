// Sends the MAD that is given in hex to the subnet administrator, and prints the answer.
#include <err.h>
#include <infiniband/umad.h>
#include <stdio.h>
#include <string.h>

enum { MAD_SIZE = 256, SA_CLASS = 3, SA_VERSION = 2, TIMEOUT_MS = 10000 };

int main(int argc, char **argv)
{
	if (argc != 2 || strlen(argv[1]) != 2 * MAD_SIZE)
		errx(2, "usage: sa_exchange HEX");
	umad_port_t facts;
	if (umad_init() || umad_get_port(NULL, 0, &facts))
		errx(1, "there is no port");
	int port = umad_open_port(NULL, 0);
	int agent = port < 0 ? port : umad_register(port, SA_CLASS, SA_VERSION, 0, NULL);
	void *message = umad_alloc(1, umad_size() + MAD_SIZE);
	if (agent < 0 || !message)
		errx(1, "cannot open the port");

	unsigned char *mad = umad_get_mad(message);
	for (int at = 0; at < MAD_SIZE; at++)
		sscanf(argv[1] + 2 * at, "%2hhx", &mad[at]);
	umad_set_addr(message, facts.sm_lid, 1, 0, 0x80010000);
	int length = MAD_SIZE;
	if (umad_send(port, agent, message, length, TIMEOUT_MS, 0) ||
	    umad_recv(port, message, &length, TIMEOUT_MS) < 0 || umad_status(message))
		errx(1, "the administrator does not answer");
	for (int at = 0; at < length; at++)
		printf("%02x ", mad[at]);
	return 0;
}
