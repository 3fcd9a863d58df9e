/* A stand-in for the NVIDIA driver's library, for the real pynvml to load.
 *
 * By default there are two GPUs of constant power: GPU-0 draws 100 W and has an energy counter,
 * and GPU-1 draws 200 W and has none. Files in the folder $NVML_STAND_IN change that:
 *
 *   count        the number of GPUs; even ones have a counter
 *   watts-N      a constant power
 *   name-N       its model; uuid-N, its UUID; total-N, its megabytes, or 0 if it does not tell
 *   slices-N     the number of MIG slices that it is cut into, named MIG-N-0 and so on
 *   trace-N      lines of "seconds watts percent" to replay, each holding until the next
 *   pids-N       lines of "pid [megabytes [percent]]": its processes; a negative pid is a host's
 *   drawing-N    the same, for graphics processes
 *   memory-N     megabytes in use, which also makes it list no processes, as on WSL
 *   reloaded     the time at which the counters restarted
 *   no-sensors   no power, energy or power limit
 *   lost         nothing answers
 *   mismatch     the driver does not start
 *
 * Under the name libcuda.so.1 it lists the GPUs backwards, as if the last were the fastest.
 * A test in the same process can set `stand_in_clock_s` to play time at its own pace. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15, MISMATCH = 18 };
enum { MOST_GPUS = 16, MOST_ROWS = 8192, MOST_PROCESSES = 64 };
typedef unsigned long long u64;
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned pid; u64 time_us; unsigned sm, memory, encoder, decoder; } Utilisation;
typedef struct { double seconds, watts, percent, joules; } Row;
typedef struct { int pid, megabytes, percent; } User;
typedef struct { int index, rows, slice; Row trace[MOST_ROWS]; } Device;

double stand_in_clock_s = -1;
static Device devices[MOST_GPUS], slices[MOST_GPUS][7];

static FILE *open_file(const char *name, int index) {
    char path[4096];
    snprintf(path, sizeof path, index < 0 ? "%s/%s" : "%s/%s-%d", getenv("NVML_STAND_IN"), name, index);
    return fopen(path, "r");
}

static double number(const char *name, int index, double otherwise) {
    FILE *file = open_file(name, index);
    if (!file) return otherwise;
    double value = 1;
    if (fscanf(file, "%lf", &value) != 1) value = 1;
    fclose(file);
    return value;
}

static int text(const char *name, int index, char *into, unsigned size) {
    FILE *file = open_file(name, index);
    if (!file) return 0;
    if (fgets(into, size, file)) into[strcspn(into, "\n")] = 0;
    return !fclose(file);
}

static int is(const char *name) { return number(name, -1, 0) != 0; }
static int sensor_status(void) { return is("lost") ? GPU_IS_LOST : is("no-sensors") ? NOT_SUPPORTED : OK; }

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return stand_in_clock_s >= 0 ? stand_in_clock_s : now.tv_sec + now.tv_nsec / 1e9;
}

static Row at(Device *device, double seconds) {
    Row row = {0, 0, 50, 0};
    if (!device->rows) row.watts = number("watts", device->index, device->index % 2 ? 200 : 100);
    for (int i = 0; i < device->rows && device->trace[i].seconds <= seconds; i++) row = device->trace[i];
    row.joules += row.watts * (seconds - row.seconds);
    return row;
}

static int users(const char *name, Device *device, User *found) {
    int count = 0;
    char line[100];
    FILE *list = open_file(name, device->index);
    while (list && count < MOST_PROCESSES && fgets(line, sizeof line, list)) {
        User user = {0, 500, 0};
        if (sscanf(line, "%d %d %d", &user.pid, &user.megabytes, &user.percent) < 1) continue;
        if (user.pid > 0 && kill(user.pid, 0) != 0 && errno != EPERM) continue;
        user.pid = abs(user.pid);
        found[count++] = user;
    }
    if (list) fclose(list);
    return count;
}

int nvmlInitWithFlags(unsigned flags) {
    for (int index = 0; index < MOST_GPUS; index++) {
        Device *device = &devices[index];
        FILE *file = open_file("trace", index);
        Row row;
        device->index = index;
        device->rows = 0;
        while (file && device->rows < MOST_ROWS && fscanf(file, "%lf %lf %lf", &row.seconds, &row.watts, &row.percent) == 3) {
            row.joules = 1;
            if (device->rows) {
                Row last = device->trace[device->rows - 1];
                row.joules = last.joules + last.watts * (row.seconds - last.seconds);
            }
            device->trace[device->rows++] = row;
        }
        if (file) fclose(file);
    }
    return is("mismatch") ? MISMATCH : OK;
}

int nvmlDeviceGetCount_v2(unsigned *count) { *count = number("count", -1, 2); return is("mismatch") ? MISMATCH : OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) { *device = &devices[index]; return OK; }
int nvmlDeviceGetPowerManagementLimit(Device *device, unsigned *milliwatts) { *milliwatts = 300000; return sensor_status(); }
int nvmlDeviceGetMaxMigDeviceCount(Device *device, unsigned *count) { *count = number("slices", device->index, 0) ? 7 : 0; return OK; }

int nvmlDeviceGetUUID(Device *device, char *uuid, unsigned size) {
    if (device->slice) snprintf(uuid, size, "MIG-%d-%d", device->index, device->slice - 1);
    else if (!text("uuid", device->index, uuid, size)) snprintf(uuid, size, "GPU-%d", device->index);
    return OK;
}

int nvmlDeviceGetName(Device *device, char *name, unsigned size) {
    if (device->slice) snprintf(name, size, "NVIDIA A100 MIG 2g.10gb");
    else if (!text("name", device->index, name, size)) snprintf(name, size, "NVIDIA GeForce RTX 3090");
    return OK;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Device *device, unsigned index, Device **slice) {
    if (index >= number("slices", device->index, 0)) return NOT_FOUND;
    *slice = &slices[device->index][index];
    (*slice)->index = device->index, (*slice)->slice = index + 1;
    return OK;
}

int cuInit(unsigned flags) { return OK; }
int cuDeviceGetCount(unsigned *count) { return nvmlDeviceGetCount_v2(count); }
int cuDeviceGet(int *device, int index) { *device = number("count", -1, 2) - 1 - index; return OK; }
int cuDeviceGetUuid(char uuid[16], int device) { memset(uuid, 0, 16); uuid[15] = device; return OK; }

int nvmlDeviceGetPowerUsage(Device *device, unsigned *milliwatts) {
    *milliwatts = 1000 * at(device, now_s()).watts;
    return sensor_status();
}

int nvmlDeviceGetTotalEnergyConsumption(Device *device, u64 *millijoules) {
    if (device->index % 2) return NOT_SUPPORTED;
    double reloaded_s = number("reloaded", -1, 0);
    *millijoules = 1000 * (at(device, now_s()).joules - (reloaded_s ? at(device, reloaded_s).joules : 0));
    return sensor_status();
}

int nvmlDeviceGetUtilizationRates(Device *device, unsigned rates[2]) {
    rates[0] = rates[1] = at(device, now_s()).percent;
    return is("lost") ? GPU_IS_LOST : OK;
}

int nvmlDeviceGetMemoryInfo(Device *device, u64 memory[3]) {
    User found[MOST_PROCESSES];
    double megabytes = number("memory", device->index, 0);
    for (int i = users("pids", device, found); i--;) megabytes += found[i].megabytes;
    for (int i = users("drawing", device, found); i--;) megabytes += found[i].megabytes;
    memory[0] = 1e6 * number("total", device->index, 24000);
    memory[2] = 1e6 * megabytes, memory[1] = memory[0] - memory[2];
    return is("lost") ? GPU_IS_LOST : memory[0] ? OK : NOT_SUPPORTED;
}

static int running(const char *name, Device *device, unsigned *count, Process *processes) {
    if (is("lost")) return GPU_IS_LOST;
    if (number("memory", device->index, -1) >= 0) return NOT_SUPPORTED;
    User found[MOST_PROCESSES];
    unsigned room = processes ? *count : 0;
    *count = users(name, device, found);
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) processes[i] = (Process){found[i].pid, 1e6 * found[i].megabytes};
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device *device, unsigned *count, Process *processes) {
    return running("pids", device, count, processes);
}

/* Only in its older form, as in an old driver. */
int nvmlDeviceGetGraphicsRunningProcesses_v2(Device *device, unsigned *count, Process *processes) {
    return running("drawing", device, count, processes);
}

int nvmlDeviceGetProcessUtilization(Device *device, Utilisation *samples, unsigned *count, u64 since_us) {
    User found[MOST_PROCESSES];
    unsigned room = samples ? *count : 0;
    *count = 0;
    for (int i = users("pids", device, found); i--;) {
        if (!found[i].percent) continue; /* idle processes are left out */
        if (*count < room) samples[*count] = (Utilisation){found[i].pid, 1e6 * now_s(), found[i].percent};
        ++*count;
    }
    return !*count ? NOT_FOUND : *count > room ? INSUFFICIENT_SIZE : OK;
}
