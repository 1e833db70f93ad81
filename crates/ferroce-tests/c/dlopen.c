/* Loads the libraries by name, as plug-ins and language bindings do, and lists the devices. */
#include <dlfcn.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>

#define FIND(library, name) ((__typeof__(&name))dlsym(library, #name))

int main(int count, char **names)
{
	for (int round = 0; count == 3 && round < 2; round++) {
		void *verbs = dlopen(names[1], RTLD_NOW), *manager = dlopen(names[2], RTLD_NOW);
		if (!verbs || !manager) {
			fprintf(stderr, "%s\n", dlerror());
			return 1;
		}
		struct ibv_device **devices = FIND(verbs, ibv_get_device_list)(NULL);
		struct ibv_context **contexts = FIND(manager, rdma_get_devices)(NULL);
		if (!devices || !devices[0] || !contexts || !FIND(verbs, ibv_alloc_pd)(contexts[0]))
			return 1;
		printf("%s %s\n", devices[0]->name, contexts[0]->device->name);
		dlclose(manager);
		dlclose(verbs);
	}
	return 0;
}
