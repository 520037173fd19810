/* Buffers and non-blocking loopback sockets, shared by the rig's three programs. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <time.h>
#include <unistd.h>

enum { MAX_FD = 1 << 16, MAX_READY = 512 };
typedef struct { char *data; size_t len, cap; } Buf; /* The data always ends in a NUL. */
typedef struct { Buf in, out; size_t sent; int open, blocked; } Socket;

static Socket sockets[MAX_FD];
static int poller;

static void fail(const char *what) {
    perror(what);
    exit(1);
}
static double seconds_on(clockid_t clock) {
    struct timespec t;
    clock_gettime(clock, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}
static double now(void) { return seconds_on(CLOCK_MONOTONIC); }

static void put(Buf *b, const char *data, size_t n) {
    if (b->len + n + 1 > b->cap && !(b->data = realloc(b->data, b->cap = 2 * (b->len + n + 1)))) fail("realloc");
    memcpy(b->data + b->len, data, n);
    b->data[b->len += n] = 0;
}
#define PUTS(b, literal) put(b, literal, sizeof literal - 1)
#define PUTF(b, ...) do { char s_[1024]; put(b, s_, snprintf(s_, sizeof s_, __VA_ARGS__)); } while (0)
static void consume(Buf *b, size_t n) {
    memmove(b->data, b->data + n, b->len - n + 1);
    b->len -= n;
}

static void start(void) {
    signal(SIGPIPE, SIG_IGN);
    poller = epoll_create1(0);
}
static int watch(int fd) {
    if (fd < 0 || fd >= MAX_FD) fail("too many sockets");
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    sockets[fd] = (Socket){.open = 1};
    epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}});
    return fd;
}
static void drop(int fd) {
    free(sockets[fd].in.data);
    free(sockets[fd].out.data);
    sockets[fd] = (Socket){0};
    close(fd);
}
static void flush(int fd) {
    Socket *s = &sockets[fd];
    ssize_t n = send(fd, s->out.data + s->sent, s->out.len - s->sent, MSG_DONTWAIT);
    if (n > 0) s->sent += n;
    int blocked = s->sent < s->out.len;
    if (!blocked) s->sent = s->out.len = 0;
    if (blocked != s->blocked)
        epoll_ctl(poller, EPOLL_CTL_MOD, fd, &(struct epoll_event){EPOLLIN | (blocked ? EPOLLOUT : 0), {.fd = fd}});
    s->blocked = blocked;
}
/* Appends what has arrived. Returns 0 when the other end is gone. */
static int receive(int fd, Buf *into) {
    static char scratch[1 << 18];
    ssize_t n = recv(fd, scratch, sizeof scratch, MSG_DONTWAIT);
    if (n > 0) put(into, scratch, n);
    return n > 0 || (n < 0 && errno == EAGAIN);
}

static struct sockaddr_in loopback(int host, int port) {
    return (struct sockaddr_in){AF_INET, htons(port), {htonl(INADDR_LOOPBACK + host)}};
}
/* Listens on `*port`, or on a free port that it stores there. */
static int listen_on(int *port) {
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    struct sockaddr_in at = loopback(0, *port);
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (bind(fd, (void *)&at, sizeof at) || listen(fd, 8192)) fail("listen");
    getsockname(fd, (void *)&at, &(socklen_t){sizeof at});
    *port = ntohs(at.sin_port);
    return watch(fd);
}
/* Takes turns among loopback's addresses: one alone runs out of ports when each request has its own connection. */
static int connect_to(int port) {
    static unsigned turn;
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    struct sockaddr_in from = loopback(turn++ % 200, 0), to = loopback(0, port);
    setsockopt(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, &(int){1}, sizeof(int));
    if (bind(fd, (void *)&from, sizeof from) || connect(fd, (void *)&to, sizeof to)) fail("connect");
    return watch(fd);
}

/* Returns what follows `name` in the head that stops at `end`, or NULL. */
static const char *header(char *head, char *end, const char *name) {
    char saved = *end;
    *end = 0;
    char *at = strcasestr(head, name);
    *end = saved;
    return at ? at + strlen(name) : NULL;
}
