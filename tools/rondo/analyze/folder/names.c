#include "rondo/analyze/folder/folder.h"
#include "util/util.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdio.h>

const char *base_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

/* Reads the word and a number, as in rank3 or rank_3. Returns where that ends, or NULL. */
static const char *parse_numbered(const char *at, const char *word, int *number) {
    if (strncasecmp(at, word, strlen(word)) != 0) {
        return NULL;
    }
    at += strlen(word);
    at += *at && strchr("_-=", *at);
    char *end = NULL;
    *number = isdigit((unsigned char)*at) ? as_rank(strtol(at, &end, 10)) : UNKNOWN;
    return end;
}

int rank_in_path(const char *path) {
    /* SGLang writes TP-3. */
    static const char *const words[] = {"rank", "worker", "TP-"};
    const char *name = base_name(path);
    int number = UNKNOWN;
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        for (const char *at = name; *at; at++) {
            if ((at == name || !isalpha((unsigned char)at[-1])) &&
                parse_numbered(at, words[i], &number)) {
                return number;
            }
        }
    }
    for (const char *at = name; at-- > path;) {
        const char *end = at == path || at[-1] == '/' ? parse_numbered(at, "rank", &number) : NULL;
        if (end && *end == '/') {
            return number;
        }
    }
    return UNKNOWN;
}

int rank_of_dump(const char *path) {
    const char *name = base_name(path);
    const char *digits = NULL;
    for (const char *at = name; *at; at++) {
        if (isdigit((unsigned char)*at) && (at == name || !isdigit((unsigned char)at[-1]))) {
            digits = at;
        }
    }
    const bool says_rank = !digits || (strcasestr(name, "rank") && rank_in_path(name) != UNKNOWN);
    return says_rank ? rank_in_path(path) : as_rank(strtol(digits, NULL, 10));
}

/* The path without the part from `start` to `end`. */
static char *without(const char *path, const char *start, const char *end) {
    char *text = NULL;
    const int length = asprintf(&text, "%.*s%s", (int)(start - path), path, end);
    return allocated(length < 0 ? NULL : text);
}

char *recorder_of_path(const char *path) {
    const char *name = base_name(path);
    /* Paddle: WORKER_time_DATE.paddle_trace.json */
    const char *date = strstr(name, "_time_");
    if (date && strstr(date, ".paddle_trace.")) {
        return without(path, date, "");
    }
    /* PyTorch: WORKER.TIME.pt.trace.json */
    const char *suffix = strstr(name, ".pt.trace.");
    const char *time = suffix ? memrchr(name, '.', (size_t)(suffix - name)) : NULL;
    if (time && time + 1 + strspn(time + 1, "0123456789") == suffix) {
        return without(path, time, "");
    }
    /* XLA: DATE/HOST.trace.json.gz */
    const char *slash = name > path ? memrchr(path, '/', (size_t)(name - 1 - path)) : NULL;
    const char *folder = slash ? slash + 1 : path;
    if (fnmatch("[0-9][0-9][0-9][0-9]_[0-9][0-9]_[0-9][0-9]_*/*.trace.json*", folder, 0) == 0) {
        return without(path, folder, name);
    }
    return NULL;
}

#define NSIGHT_QUERY                                                                               \
    "sqlite3 -json FILE.sqlite \"SELECT 'X' ph, 'kernel' cat, value name, start/1e3 ts, "          \
    "([end]-start)/1e3 dur FROM CUPTI_ACTIVITY_KIND_KERNEL JOIN StringIds ON id=demangledName "    \
    "WHERE deviceId=0\" > rank0.json"

const char *advice_for_path(const char *path) {
    /* The first that matches decides. */
    static const struct {
        const char *pattern;
        const char *advice;
    } kinds[] = {
        {"*.@(nsys-rep|qdrep)",
         "it is a report of Nsight Systems. Export it with `nsys export --type sqlite FILE`, and "
         "convert each GPU's kernels with: " NSIGHT_QUERY},
        {"*.sqlite", "it is a database. If Nsight Systems exported it, convert each GPU's kernels "
                     "with: " NSIGHT_QUERY},
        {"*.qdstrm", "it is a raw recording of Nsight Systems. Make a report of it with "
                     "QdstrmImporter, and name that to learn how to go on"},
        {"*.@(ncu-rep|nsight-cuprof-report)",
         "it is a report of Nsight Compute, which has no timeline: record with torch.profiler or "
         "RONDO_TRACE"},
        {"*.xplane.pb",
         "it is an XPlane file. JAX writes a .trace.json.gz beside it. If that is missing, convert "
         "it with: python -c \"import sys, jaxlib._profiler as p; "
         "p.ProfilerSession().export(open(sys.argv[1], 'rb').read(), 'converted')\" FILE"},
        {"*.paddle_trace.pb",
         "it is Paddle's protobuf format. Convert it with "
         "paddle.profiler.load_profiler_result(FILE).save('trace.json', 'json')"},
        {"*.@(pftrace|perfetto-trace)",
         "it is Perfetto's binary format. Convert it with `traceconv json FILE trace.json`"},
        {"*.@(zip|tar|tgz|tar.*|7z|bz2|xz|zst)", "it is an archive, or is compressed with "
                                                 "something other than gzip: unpack it first"},
    };
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (fnmatch(kinds[i].pattern, base_name(path), FNM_EXTMATCH) == 0) {
            return kinds[i].advice;
        }
    }
    return NULL;
}
