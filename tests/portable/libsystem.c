/* The calls that platform/darwin.py makes, answered from Linux's /proc in the shapes that macOS uses. */
#define _GNU_SOURCE
#include <dirent.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

struct identity {
    uint32_t flags, status, exit_status, pid, parent, ids[7];
    char names[48];
    uint32_t files, group, rest[4];
    uint64_t started[2];
    uint8_t uuid[16];
    uint64_t serial, more[4];
};
struct task { uint64_t sizes[6]; int32_t counters[9], threads, rest[2]; };
struct usage {
    uint8_t uuid[16];
    uint64_t user, kernel, wakeups[2], pageins, wired, resident, footprint, times[2];
    uint64_t their_user, their_kernel, theirs[4], read, written;
};
struct file {
    uint64_t open[3];
    uint32_t device;
    uint16_t mode, links;
    uint64_t inode, owner, times[8];
    int64_t size, blocks, rest[6];
};

/* Apple silicon's unit of time is 125/3 ns. */
static uint64_t units(long long ticks) { return ticks * 24000000 / sysconf(_SC_CLK_TCK); }
int mach_timebase_info(uint32_t *ratio) { ratio[0] = 125; ratio[1] = 3; return 0; }

static int slurp(int pid, const char *name, char *text) {
    sprintf(text, "/proc/%d/%s", pid, name);
    FILE *file = fopen(text, "re");
    if (!file) return 0;
    size_t size = fread(text, 1, 4095, file);
    fclose(file);
    text[size] = 0;
    return size > 0;
}

/* The state, with the numbers after it at the places that proc(5) gives them. */
static char status(int pid, long long *field) {
    char text[4096];
    if (!slurp(pid, "stat", text)) return 0;
    char *at = strrchr(text, ')') + 2, state = *at++;
    for (int n = 4; n <= 24; n++) field[n] = strtoll(at, &at, 10);
    return state;
}

static uint64_t figure(int pid, const char *name, const char *key) {
    char text[4096], *at;
    return slurp(pid, name, text) && (at = strstr(text, key)) ? atoll(at + strlen(key)) : 0;
}

static int numbers(const char *path, int *found, int room, int step) {
    DIR *folder = opendir(path);
    int count = 0;
    for (struct dirent *entry; folder && (entry = readdir(folder)) && count + step <= room;)
        if (entry->d_name[0] >= '0' && entry->d_name[0] <= '9') {
            found[count] = atoi(entry->d_name);
            if (step == 2) found[count + 1] = 1;
            count += step;
        }
    if (folder) closedir(folder);
    return 4 * count;
}

int proc_listpids(uint32_t by, uint32_t uid, int *pids, int size) {
    return numbers("/proc", pids, size / 4, 1);
}

int proc_pidinfo(int pid, int what, uint64_t argument, void *answer, int size) {
    long long field[25];
    char state = status(pid, field), path[64];
    if (!state || state == 'X' || (state == 'Z' && !argument)) return 0;
    if (what == 18 && size == sizeof(struct identity)) {
        *(struct identity *)answer = (struct identity){
            .status = state == 'Z' ? 5 : state == 'T' ? 4 : 2, .parent = field[4],
            .group = field[5], .serial = field[22] << 22 | pid};
        return size;
    }
    if (what == 4 && size == sizeof(struct task)) {
        *(struct task *)answer = (struct task){.threads = field[20]};
        return size;
    }
    sprintf(path, "/proc/%d/fd", pid);
    return what != 1 ? 0 : answer ? numbers(path, answer, size / 4, 2) : 8192;
}

int proc_pidfdinfo(int pid, int fd, int what, struct file *answer, int size) {
    char path[64];
    struct stat found;
    sprintf(path, "/proc/%d/fd/%d", pid, fd);
    if (size != sizeof *answer || stat(path, &found)) return 0;
    *answer = (struct file){.device = found.st_dev, .mode = found.st_mode, .links = found.st_nlink,
                            .inode = found.st_ino, .size = found.st_size, .blocks = found.st_blocks};
    return size;
}

int proc_pid_rusage(int pid, int version, struct usage *answer) {
    long long field[25];
    if (version != 2 || !status(pid, field)) return -1;
    *answer = (struct usage){
        .user = units(field[14]), .kernel = units(field[15]),
        .their_user = units(field[16]), .their_kernel = units(field[17]),
        .footprint = figure(pid, "status", "RssAnon:") * 1024,
        .written = figure(pid, "io", "\nwrite_bytes:")};
    return 0;
}

/* The stand-in for sandbox-exec leaves the mark's last digits in a limit that children inherit. */
int sandbox_check(int pid, const char *operation, int how, ...) {
    struct rlimit limit;
    if (prlimit(pid, RLIMIT_LOCKS, NULL, &limit)) return -1;
    if (limit.rlim_max == RLIM_INFINITY) return 0;
    va_list rest;
    va_start(rest, how);
    const char *name = va_arg(rest, const char *);
    va_end(rest);
    return strtoull(name + strlen(name) - 12, NULL, 16) != limit.rlim_max;
}
