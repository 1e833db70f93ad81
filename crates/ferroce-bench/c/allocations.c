/* A program that does little but allocate: small blocks of random sizes and lifetimes. */
#include <stdint.h>
#include <stdlib.h>

int main(void)
{
	static char *volatile blocks[4096];
	uint32_t state = 1;
	for (int i = 0; i < 10 * 1000 * 1000; i++) {
		state = state * 1664525 + 1013904223;
		char *volatile *block = blocks + (state >> 20);
		free(*block);
		*block = malloc(8 + (state >> 8) % 500);
		**block = 1;
	}
	return 0;
}
