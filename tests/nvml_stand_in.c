/* Two GPUs of constant power. GPU-0 draws 100 W and has an energy counter; GPU-1 draws
 * 200 W and has none. In the folder $NVML_STAND_IN, the file `pids-N` lists the processes
 * on GPU N, and a file `lost` makes both stop answering. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15 };
typedef struct { unsigned pid; unsigned long long memory; unsigned gpu_instance, compute_instance; } Process;
static int devices[2] = {0, 1};

static const char *file(const char *name, int index) {
    static char path[4096];
    snprintf(path, sizeof path, index < 0 ? "%s/%s" : "%s/%s-%d", getenv("NVML_STAND_IN"), name, index);
    return path;
}
static int lost(void) { return access(file("lost", -1), F_OK) == 0; }

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, int **device) { *device = &devices[index]; return OK; }
int nvmlDeviceGetUUID(int *device, char *uuid, unsigned size) { snprintf(uuid, size, "GPU-%d", *device); return OK; }
int nvmlDeviceGetPowerManagementLimit(int *device, unsigned *milliwatts) { *milliwatts = 300000; return OK; }

int nvmlDeviceGetHandleByUUID(const char *uuid, int **device) {
    int index;
    if (sscanf(uuid, "GPU-%d", &index) != 1 || index > 1) return NOT_FOUND;
    *device = &devices[index];
    return OK;
}

int nvmlDeviceGetPowerUsage(int *device, unsigned *milliwatts) {
    *milliwatts = 100000 * (*device + 1);
    return lost() ? GPU_IS_LOST : OK;
}

int nvmlDeviceGetTotalEnergyConsumption(int *device, unsigned long long *millijoules) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *millijoules = 100 * (now.tv_sec * 1000ULL + now.tv_nsec / 1000000);
    return lost() ? GPU_IS_LOST : *device ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(int *device, unsigned *count, Process *processes) {
    unsigned found = 0, pid;
    FILE *list = fopen(file("pids", *device), "r");
    while (list && fscanf(list, "%u", &pid) == 1) {
        if (kill(pid, 0) != 0) continue;
        if (processes && found < *count) processes[found].pid = pid;
        found++;
    }
    if (list) fclose(list);
    int fits = found == 0 || (processes && found <= *count);
    *count = found;
    return fits ? OK : INSUFFICIENT_SIZE;
}
