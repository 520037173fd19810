/* client PORT CONNECTIONS SECONDS MAX_REQUESTS RECONNECT ANSWER_BYTES ANSWER_EVENTS < REQUEST
 *
 * A closed loop: each connection asks once, and again after each answer until SECONDS have passed, MAX_REQUESTS have
 * gone out or SIGTERM arrives. With RECONNECT 1 each request has a new connection. Each "@@@@@@@@" in the request becomes
 * a counter, so that no two are equal, and "key-###" gets its last three digits. An answer counts as an error unless it
 * is a complete 200 of exactly ANSWER_BYTES and ANSWER_EVENTS. Prints one line of JSON.
 */
#include "net.h"

enum { MAX_SAMPLES = 4000000, PATIENCE_SECONDS = 60, MAX_COUNTERS = 4 };
enum reading { HEAD, FIXED, CHUNK_SIZE, CHUNK_DATA };
typedef struct { enum reading reading; long left, bytes, events; int status, last_chunk; char previous; double began; } Conn;
typedef struct { float values[MAX_SAMPLES]; long count; } Samples;

static Conn conns[MAX_FD];
static Samples latencies, first_bytes, event_delays;
static Buf request;
static char *counters[MAX_COUNTERS], *key;
static long asked, requests, events, errors, in_flight;
static volatile sig_atomic_t stopping;

static void record(Samples *s, double microseconds) {
    if (s->count < MAX_SAMPLES) s->values[s->count++] = microseconds;
}
static int ascending(const void *a, const void *b) { return (*(float *)a > *(float *)b) - (*(float *)a < *(float *)b); }
static void print_quantiles(const char *name, Samples *s) {
    qsort(s->values, s->count, sizeof(float), ascending);
    printf(",\"%s_p50_us\":%.1f,\"%s_p99_us\":%.1f,\"%s_max_us\":%.1f", name, s->values[s->count / 2], name,
           s->values[s->count * 99 / 100], name, s->values[s->count ? s->count - 1 : 0]);
}

static void ask(int fd) {
    char digits[24];
    sprintf(digits, "%08ld", 10000000 + (getpid() * 7919L + asked * 104729) % 90000000);
    for (int i = 0; i < MAX_COUNTERS && counters[i]; i++) memcpy(counters[i], digits, 8);
    if (key) memcpy(key + 4, digits + 5, 3);
    asked++;
    in_flight++;
    conns[fd] = (Conn){.began = now()};
    put(&sockets[fd].out, request.data, request.len);
    flush(fd);
}
static void read_body(Conn *c, const char *data, size_t n) {
    const char *stamp = c->reading == CHUNK_DATA ? memmem(data, n < 80 ? n : 80, "\"created\":1", 11) : NULL;
    if (stamp && stamp + 26 <= data + n) record(&event_delays, now() * 1e6 - atol(stamp + 11));
    for (const char *at = data; (at = memchr(at, '\n', data + n - at)); at++)
        c->events += (at == data ? c->previous : at[-1]) != '\n'; /* An event is a line that is not empty. */
    if (n) c->previous = data[n - 1];
    c->bytes += n;
}
/* Returns 1 when a whole response has been read. */
static int read_response(Conn *c, Buf *in) {
    size_t at = 0;
    int done = 0;
    while (!done && at < in->len) {
        char *p = in->data + at, *end;
        long have = in->len - at, take = have < c->left ? have : c->left;
        if (c->reading == HEAD) {
            if (!(end = strstr(p, "\r\n\r\n"))) break;
            const char *length = header(p, end, "\r\ncontent-length:");
            c->status = atoi(p + 9);
            record(&first_bytes, (now() - c->began) * 1e6);
            c->reading = length ? FIXED : CHUNK_SIZE;
            c->left = length ? atol(length) : 0;
            done = length && !c->left;
            at += end + 4 - p;
        } else if (c->reading == CHUNK_SIZE) {
            if (!(end = strstr(p, "\r\n"))) break;
            c->left = strtol(p, NULL, 16) + 2;
            c->last_chunk = c->left == 2;
            c->reading = CHUNK_DATA;
            at += end + 2 - p;
        } else {
            long payload = c->reading == FIXED ? take : c->left - 2 < take ? c->left - 2 : take;
            read_body(c, p, payload > 0 ? payload : 0);
            at += take;
            if ((c->left -= take)) break;
            done = c->reading == FIXED || c->last_chunk;
            c->reading = CHUNK_SIZE;
        }
    }
    if (at) consume(in, at);
    return done;
}

static void read_request(void) {
    char block[1 << 16];
    for (size_t n; (n = fread(block, 1, sizeof block, stdin));) put(&request, block, n);
    key = strstr(request.data, "key-###");
    char *at = request.data;
    for (int i = 0; i < MAX_COUNTERS && (at = strstr(at, "@@@@@@@@")); i++, at += 8) counters[i] = at;
}
static void stop(int signal) { stopping = signal; }

int main(int argc, char **argv) {
    if (argc != 8) return fputs("usage: see the top of client.c\n", stderr), 2;
    int port = atoi(argv[1]), connections = atoi(argv[2]), reconnect = atoi(argv[5]);
    long max_requests = atol(argv[4]), answer_bytes = atol(argv[6]), answer_events = atol(argv[7]);
    start();
    signal(SIGTERM, stop);
    read_request();
    double cpu = seconds_on(CLOCK_PROCESS_CPUTIME_ID), began = now(), deadline = began + atof(argv[3]);
    while (connections-- && asked < max_requests) ask(connect_to(port));
    for (struct epoll_event ready[MAX_READY]; in_flight;) {
        int n = epoll_wait(poller, ready, MAX_READY, PATIENCE_SECONDS * 1000);
        if (!n) break;
        for (int i = 0; i < n; i++) {
            int fd = ready[i].data.fd;
            Conn *c = &conns[fd];
            if (ready[i].events & EPOLLOUT) flush(fd);
            if (!(ready[i].events & ~EPOLLOUT)) continue;
            int alive = receive(fd, &sockets[fd].in);
            if (alive && !read_response(c, &sockets[fd].in)) continue;
            in_flight--;
            if (alive && c->status == 200 && c->bytes == answer_bytes && c->events == answer_events) {
                requests++;
                events += c->events;
                record(&latencies, (now() - c->began) * 1e6);
            } else {
                errors++;
            }
            int again = alive && !stopping && asked < max_requests && now() < deadline;
            if (!again || reconnect) drop(fd);
            if (again) ask(reconnect ? connect_to(port) : fd);
        }
    }
    printf("{\"requests\":%ld,\"events\":%ld,\"errors\":%ld,\"seconds\":%f,\"cpu_seconds\":%f", requests, events,
           errors + in_flight, now() - began, seconds_on(CLOCK_PROCESS_CPUTIME_ID) - cpu);
    print_quantiles("latency", &latencies);
    print_quantiles("first_byte", &first_bytes);
    print_quantiles("delay", &event_delays);
    puts("}");
}
