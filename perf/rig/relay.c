/* relay PORT WORKER_PORT
 *
 * The floor: copies bytes between each client and one worker. It reads no HTTP and calls no prefill worker.
 */
#include "net.h"

static int other_end[MAX_FD];

int main(int argc, char **argv) {
    if (argc != 3) return fputs("usage: see the top of relay.c\n", stderr), 2;
    start();
    int port = atoi(argv[1]), listener = listen_on(&port);
    for (struct epoll_event ready[MAX_READY];;)
        for (int i = 0, n = epoll_wait(poller, ready, MAX_READY, -1); i < n; i++) {
            int fd = ready[i].data.fd, other = other_end[fd];
            if (fd == listener) {
                for (int client; (client = accept(fd, NULL, NULL)) >= 0;)
                    other_end[other_end[watch(client)] = connect_to(atoi(argv[2]))] = client;
            } else if (!sockets[fd].open) {
                continue;
            } else if (ready[i].events == EPOLLOUT) {
                flush(fd);
            } else if (receive(fd, &sockets[other].out)) {
                flush(other);
            } else {
                drop(fd);
                drop(other);
            }
        }
}
