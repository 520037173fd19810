/* workers PAIRS [plain]
 *
 * Stand-in SGLang workers that cost almost nothing. Prints the ports of PAIRS prefill workers, then of PAIRS decode
 * workers; with "plain", all say that they are plain workers. A stream's first event goes out at once; then every
 * running stream gets one event per step, as in an engine's batch. Besides SGLang's routes, any port answers
 * GET /step/MICROSECONDS (0 holds all streams), GET /streams (how many are running), and /answer/main and
 * /answer/prefill, whose body, unless it is empty, becomes those workers' answer to every later POST.
 */
#include "net.h"
#include <sys/timerfd.h>

enum { PROMPT_LOGPROBS = 2048, LARGE_BODY = 128 << 10, BODY_END = 4096 };
typedef struct { int listener, prefill, generate_route, logprobs, prompt_logprobs, steady, tokens_left, tokens_sent, slot; } Conn;

static Conn conns[MAX_FD];
static int streams[MAX_FD], stream_count, timer, plain;
static Buf prompt_logprobs, fixed_answers[2];

static const char *last(const char *text, size_t n, const char *key) {
    const char *found = NULL;
    for (const char *at = text; (at = memmem(at, text + n - at, key, strlen(key))); at++) found = at;
    return found;
}
/* Returns a key's value. The last duplicate wins. A large body is mostly prompt, so only its ends are searched. */
static const char *field(const char *body, size_t n, const char *key) {
    const char *at = n < LARGE_BODY ? last(body, n, key) : last(body + n - BODY_END, BODY_END, key);
    if (!at && n >= LARGE_BODY) at = last(body, BODY_END, key);
    return at ? at + strlen(key) + strspn(at + strlen(key), ": ") : "";
}
/* Returns how many prompts a value of input_ids holds, or 0 if it is no batch. */
static int batch_size(const char *ids) {
    int size = 0;
    if (*ids == '[')
        for (ids++; *(ids += strspn(ids, ", ")) == '['; ids = strchr(ids, ']') + 1) size++;
    return size;
}

/* "created" holds the time of writing in microseconds, from which the client works out each event's delay.
 * For the user "steady" it stays the same, as an engine's does. */
static void chat_answer(Buf *b, const Conn *c, int streamed, int finished) {
    PUTF(b, "{\"id\":\"0123456789abcdef0123456789abcdef\",\"created\":1%015ld,\"object\":\"chat.completion%s\","
            "\"model\":\"rig\",\"choices\":[{\"index\":0,\"%s\":{\"role\":null,\"content\":\" word\","
            "\"reasoning_content\":null,\"tool_calls\":null},\"logprobs\":null,\"finish_reason\":%s,"
            "\"matched_stop\":null}],\"usage\":%s}",
         c->steady ? 0 : (long)(now() * 1e6), streamed ? ".chunk" : "", streamed ? "delta" : "message", finished ? "\"length\"" : "null",
         streamed ? "null" : "{\"prompt_tokens\":250,\"total_tokens\":251,\"completion_tokens\":1},"
                             "\"metadata\":{\"weight_version\":\"default\"}");
}
static void generate_answer(Buf *b, const Conn *c, int tokens, int finished) {
    PUTS(b, "{\"text\":\" word\",\"output_ids\":[7");
    for (int i = 1; i < tokens; i++) PUTS(b, ",7");
    PUTF(b, "],\"meta_info\":{\"id\":\"0123456789abcdef\",\"finish_reason\":%s,\"prompt_tokens\":%d,"
            "\"weight_version\":\"default\",",
         finished ? "{\"type\":\"length\",\"length\":1}" : "null", PROMPT_LOGPROBS);
    if (c->logprobs) {
        PUTS(b, "\"input_token_logprobs\":[");
        if (c->prompt_logprobs) put(b, prompt_logprobs.data, prompt_logprobs.len);
        PUTS(b, "],\"output_token_logprobs\":[[-0.4375123977661133,7,null]");
        for (int i = 1; i < tokens; i++) PUTS(b, ",[-0.4375123977661133,7,null]");
        PUTS(b, "],");
    }
    PUTF(b, "\"completion_tokens\":%d,\"cached_tokens\":0}}", tokens);
}

static void end_stream(int fd) {
    int moved = streams[--stream_count];
    streams[conns[moved].slot = conns[fd].slot] = moved;
}
static void emit_token(int fd) {
    static Buf event;
    Conn *c = &conns[fd];
    Buf *out = &sockets[fd].out;
    int finished = --c->tokens_left == 0;
    event.len = 0;
    c->generate_route ? generate_answer(&event, c, ++c->tokens_sent, finished) : chat_answer(&event, c, 1, finished);
    PUTF(out, "%zx\r\ndata: ", event.len + 8);
    put(out, event.data, event.len);
    PUTS(out, "\n\n\r\n");
    if (finished) {
        PUTS(out, "e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n");
        end_stream(fd);
    }
    flush(fd);
}
static void reply(int fd, int status, const char *body) {
    PUTF(&sockets[fd].out, "HTTP/1.1 %d X\r\ndate: Thu, 01 Jan 2026 00:00:00 GMT\r\nserver: uvicorn\r\n"
                           "content-length: %zu\r\ncontent-type: application/json\r\n\r\n", status, strlen(body));
    put(&sockets[fd].out, body, strlen(body));
    flush(fd);
}

static void generate(int fd, const char *body, size_t n) {
    static Buf whole;
    Conn *c = &conns[fd];
    c->logprobs = c->generate_route && *field(body, n, "\"return_logprob\"") == 't';
    c->prompt_logprobs = c->logprobs && c->prefill && *field(body, n, "\"logprob_start_len\"") == '0';
    int tokens = c->prefill ? 1 : atoi(field(body, n, c->generate_route ? "\"max_new_tokens\"" : "\"max_tokens\""));
    if (tokens < 1) tokens = atoi(field(body, n, "\"max_completion_tokens\""));
    /* A router that writes the body anew may put either field between a long prompt and long tools. */
    const char *limit = tokens < 1 ? last(body, n, "\"max_tokens\":") ?: last(body, n, "\"max_completion_tokens\":") : NULL;
    if (limit) tokens = atoi(strchr(limit, ':') + 1);
    if (tokens < 1) return reply(fd, 400, "{}");
    if (*field(body, n, "\"stream\"") == 't') {
        PUTS(&sockets[fd].out, "HTTP/1.1 200 OK\r\ndate: Thu, 01 Jan 2026 00:00:00 GMT\r\nserver: uvicorn\r\n"
                               "content-type: text/event-stream; charset=utf-8\r\ntransfer-encoding: chunked\r\n\r\n");
        c->steady = !strncmp(field(body, n, "\"user\""), "\"steady\"", 8);
        c->tokens_left = tokens;
        c->tokens_sent = 0;
        streams[c->slot = stream_count++] = fd;
        return emit_token(fd);
    }
    /* A router may pass n on, send a batch of copies, or send n requests. */
    int items = c->generate_route ? batch_size(field(body, n, "\"input_ids\"")) : 0;
    int samples = c->generate_route ? atoi(field(body, n, "\"n\"")) : 1;
    if (samples > 1) items = samples * (items ? items : 1);
    whole.len = 0;
    if (!items) c->generate_route ? generate_answer(&whole, c, tokens, 1) : chat_answer(&whole, c, 0, 1);
    for (int i = 0; i < items; i++) {
        put(&whole, i ? "," : "[", 1);
        generate_answer(&whole, c, tokens, 1);
    }
    if (items) PUTS(&whole, "]");
    reply(fd, 200, whole.data);
}

static int under(const char *path, const char *prefix) { return !strncmp(path, prefix, strlen(prefix)); }
static void describe(int fd, const char *path) {
    char s[512] = "";
    if (under(path, "/step/")) {
        long us = atol(path + 6);
        struct timespec step = {us / 1000000, us % 1000000 * 1000};
        timerfd_settime(timer, 0, &(struct itimerspec){step, step}, NULL);
    } else if (under(path, "/streams")) {
        sprintf(s, "%d", stream_count);
    } else if (under(path, "/v1/models")) {
        strcpy(s, "{\"object\":\"list\",\"data\":[{\"id\":\"rig\",\"object\":\"model\",\"owned_by\":\"sglang\"}]}");
    } else if (under(path, "/server_info") || under(path, "/model_info") || under(path, "/get_server_info") ||
               under(path, "/get_model_info")) {
        sprintf(s, "{\"model_path\":\"rig\",\"served_model_name\":\"rig\",\"is_generation\":true,\"dp_size\":1,"
                   "\"tp_size\":1,\"version\":\"1.0.1\",\"weight_version\":\"default\","
                   "\"disaggregation_mode\":\"%s\",\"internal_states\":[{}]}",
                plain ? "null" : conns[fd].prefill ? "prefill" : "decode");
    } else if (!under(path, "/health") && !under(path, "/ready")) {
        return reply(fd, 404, "{}");
    }
    reply(fd, 200, s);
}

static void hang_up(int fd) {
    if (conns[fd].tokens_left) end_stream(fd);
    drop(fd);
}
static void serve(int fd) {
    Buf *in = &sockets[fd].in;
    char *end = in->len ? strstr(in->data, "\r\n\r\n") : NULL;
    if (!end) return;
    if (under(in->data, "PRI ")) return hang_up(fd); /* A peer router asks whether this is gRPC. */
    size_t head = end + 4 - in->data, n = 0;
    const char *length = header(in->data, end, "\r\ncontent-length:");
    if (length) {
        n = atol(length);
    } else if (header(in->data, end, "\r\ntransfer-encoding:")) {
        if (strcmp(in->data + in->len - 7, "\r\n0\r\n\r\n")) return;
        n = in->len - head;
    }
    if (in->len < head + n) return;
    const char *path = strchr(in->data, ' ') + 1;
    conns[fd].generate_route = under(path, "/generate");
    Buf *fixed = &fixed_answers[under(path, "/answer") ? under(path, "/answer/prefill") : conns[fd].prefill];
    if (under(path, "/answer")) {
        fixed->len = 0;
        put(fixed, in->data + head, n);
        reply(fd, 200, "");
    } else if (under(in->data, "POST ")) {
        fixed->len ? reply(fd, 200, fixed->data) : generate(fd, in->data + head, n);
    } else {
        describe(fd, path);
    }
    consume(in, head + n);
}

int main(int argc, char **argv) {
    if (argc < 2) return fputs("usage: see the top of workers.c\n", stderr), 2;
    plain = argc > 2;
    start();
    for (int i = 0; i < PROMPT_LOGPROBS; i++)
        PUTF(&prompt_logprobs, "%s[%.16g,%d,null]", i ? "," : "", (double)(float)(-0.1 - i % 97 / 7.0), 1000 + i);
    for (int i = 0, pairs = atoi(argv[1]); i < 2 * pairs; i++) {
        int port = 0;
        conns[listen_on(&port)] = (Conn){.listener = 1, .prefill = i < pairs && !plain};
        printf("%d ", port);
    }
    puts("");
    fflush(stdout);
    timer = watch(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK));
    for (struct epoll_event ready[MAX_READY];;)
        for (int i = 0, n = epoll_wait(poller, ready, MAX_READY, -1); i < n; i++) {
            int fd = ready[i].data.fd;
            if (fd == timer) {
                if (read(fd, &(long){0}, 8) != 8) continue;
                for (int slot = stream_count; slot--;) /* This runs backwards: a stream that ends frees its slot. */
                    if (!sockets[streams[slot]].blocked) emit_token(streams[slot]);
            } else if (conns[fd].listener) {
                for (int peer; (peer = accept(fd, NULL, NULL)) >= 0;) conns[watch(peer)] = (Conn){.prefill = conns[fd].prefill};
            } else {
                if (ready[i].events & EPOLLOUT) flush(fd);
                if (ready[i].events & ~EPOLLOUT) receive(fd, &sockets[fd].in) ? serve(fd) : hang_up(fd);
            }
        }
}
