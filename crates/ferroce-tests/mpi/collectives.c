/* An all-to-all and an all-reduce at several sizes, with every element checked. */
#include <malloc.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static int turn;

static long element(int from, int to, int index)
{
	return (from * 1000L + to) * 1000003 + index + turn;
}

int main(int count, char **arguments)
{
	int rank, ranks;
	long wrong = 0, all_wrong;
	MPI_Init(&count, &arguments);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);

	/* The largest buffers are unmapped and come back at the same addresses. A registration cache
	 * whose hooks missed that would go on using the old pages. */
	mallopt(M_MMAP_THRESHOLD, 128 << 10);
	for (turn = 0; turn < 6; turn++) {
		int length = 1 << 5 * (turn < 3 ? turn : 3);
		long *sent = calloc((size_t)length * ranks, sizeof(long));
		long *got = calloc((size_t)length * ranks, sizeof(long));
		for (int i = 0; i < length * ranks; i++)
			sent[i] = element(rank, i / length, i % length);

		MPI_Alltoall(sent, length, MPI_LONG, got, length, MPI_LONG, MPI_COMM_WORLD);
		for (int i = 0; i < length * ranks; i++)
			wrong += got[i] != element(i / length, rank, i % length);

		MPI_Allreduce(sent, got, length, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
		for (int i = 0; i < length; i++) {
			for (int from = 0; from < ranks; from++)
				got[i] -= element(from, 0, i);
			wrong += got[i] != 0;
		}
		free(sent);
		free(got);
	}

	MPI_Allreduce(&wrong, &all_wrong, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	if (rank == 0)
		printf("%d ranks, %ld wrong elements\n", ranks, all_wrong);
	MPI_Finalize();
	return wrong != 0;
}
