/* Preloaded into every process that a test starts: no address but 127.0.0.1 and ::1, and no
   name look-up that could leave the machine. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int off(void) { return getenv("LOOPBACK_GUARD_OFF") != NULL; }

static int local_v4(const void *bytes) {
    return !memcmp(bytes, "\x7f\0\0\1", 4) || !memcmp(bytes, "\0\0\0\0", 4);
}

static int local_v6(const struct in6_addr *address) {
    if (IN6_IS_ADDR_V4MAPPED(address)) return local_v4(address->s6_addr + 12);
    return IN6_IS_ADDR_LOOPBACK(address) || IN6_IS_ADDR_UNSPECIFIED(address);
}

static int refused(const struct sockaddr *to) {
    int local = 1;
    if (to && to->sa_family == AF_INET) local = local_v4(&((struct sockaddr_in *)to)->sin_addr);
    if (to && to->sa_family == AF_INET6) local = local_v6(&((struct sockaddr_in6 *)to)->sin6_addr);
    if (local || off()) return 0;
    errno = EPERM;
    return 1;
}

int connect(int fd, const struct sockaddr *to, socklen_t size) {
    return refused(to) ? -1 : REAL(connect)(fd, to, size);
}

ssize_t sendto(int fd, const void *data, size_t length, int flags, const struct sockaddr *to,
               socklen_t size) {
    return refused(to) ? -1 : REAL(sendto)(fd, data, length, flags, to, size);
}

ssize_t sendmsg(int fd, const struct msghdr *message, int flags) {
    return refused(message->msg_name) ? -1 : REAL(sendmsg)(fd, message, flags);
}

int getaddrinfo(const char *name, const char *port, const struct addrinfo *hints,
                struct addrinfo **found) {
    char own[256] = "";
    struct in6_addr address;
    if (name && !off() && strcmp(name, "localhost")) {
        gethostname(own, sizeof own - 1);
        if (!strcmp(name, own)) name = "localhost"; /* ranks on one machine find each other so */
        else if (!(inet_pton(AF_INET, name, &address) == 1 && local_v4(&address)) &&
                 !(inet_pton(AF_INET6, name, &address) == 1 && local_v6(&address)))
            return EAI_NONAME;
    }
    return REAL(getaddrinfo)(name, port, hints, found);
}
