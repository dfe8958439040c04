#include "config/table.h"

#include "util/util.h"

#include <ctype.h>
#include <errno.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

/* ---- Types ---- */

/* The field is a bool, an int or an enum. */
static void store_number(const struct setting *setting, void *field, int value) {
    if (setting->bytes == sizeof(bool)) {
        *(bool *)field = value;
    } else {
        memcpy(field, &value, sizeof value);
    }
}

static bool parse_word(const struct setting *setting, const char *text, void *field) {
    for (const struct setting_word *word = setting->type->words; word->text; word++) {
        if (strcasecmp(text, word->text) == 0) {
            store_number(setting, field, word->value);
            return true;
        }
    }
    return false;
}

static bool parse_count(const struct setting *setting, const char *text, void *field) {
    (void)setting;
    char *end = NULL;
    const long long value = strtoll(text, &end, 0);
    *(int *)field = (int)value;
    return !*end && value >= 0 && value <= INT_MAX;
}

static bool parse_seconds(const struct setting *setting, const char *text, void *field) {
    (void)setting;
    /* The program may have chosen a locale with a decimal comma. */
    locale_t c_locale = newlocale(LC_ALL_MASK, "C", NULL);
    if (!c_locale) {
        return false;
    }
    char *end = NULL;
    const double value = strtod_l(text, &end, c_locale);
    freelocale(c_locale);
    *(double *)field = value;
    /* The limit keeps nanoseconds within 64 bits. */
    return !*end && value >= 0 && value <= 1e9;
}

static bool parse_text(const struct setting *setting, const char *text, void *field) {
    const size_t bytes = strlen(text) + 1;
    if (bytes > setting->bytes) {
        return false;
    }
    memcpy(field, text, bytes);
    return true;
}

static bool parse_ports(const struct setting *setting, const char *text, void *field) {
    (void)setting;
    char *end = NULL;
    const long first = strtol(text, &end, 10);
    const long last = *end == '-' ? strtol(end + 1, &end, 10) : first;
    *(struct port_range *)field = (struct port_range){(int)first, (int)last};
    return !*text || (!*end && first > 0 && first <= last && last <= UINT16_MAX);
}

/* NCCL reads an integer in C's syntax, and passes over whatever follows it. */
static bool read_nccl_integer(const char *text, long long *value) {
    char *end = NULL;
    errno = 0;
    *value = strtoll(text, &end, 0);
    return end != text && errno == 0;
}

/* NCCL's own default for some counts is -2. */
static bool parse_nccl_count(const struct setting *setting, const char *text, void *field) {
    (void)setting;
    long long value = 0;
    if (!read_nccl_integer(text, &value) || (value < 0 && value != -2)) {
        return false;
    }
    *(int *)field = value < 0 ? 0 : (int)min_size((size_t)value, INT_MAX);
    return true;
}

/* Here 0 is a count like any other, and -1 stands for NCCL's default. */
static bool parse_optional_count(const struct setting *setting, const char *text, void *field) {
    long long value = 0;
    if (!*text || (read_nccl_integer(text, &value) && value == -2)) {
        *(int *)field = -1;
        return true;
    }
    return parse_nccl_count(setting, text, field);
}

/* One of the type's words, or any integer. Only 0 is told from the other levels. */
static bool parse_nccl_level(const struct setting *setting, const char *text, void *field) {
    long long value = 0;
    const bool is_integer = read_nccl_integer(text, &value);
    store_number(setting, field, value != 0);
    return is_integer || parse_word(setting, text, field);
}

/* NCCL's integers date from before it had words, and leave out NVLink. */
static bool parse_p2p_level(const struct setting *setting, const char *text, void *field) {
    static const enum p2p_level levels[] = {P2P_LEVEL_LOC, P2P_LEVEL_PIX, P2P_LEVEL_PXB,
                                            P2P_LEVEL_PHB, P2P_LEVEL_SYS};
    long long value = 0;
    if (!isdigit((unsigned char)text[0]) || !read_nccl_integer(text, &value)) {
        return parse_word(setting, text, field);
    }
    store_number(setting, field, (int)levels[min_size((size_t)value, COUNT_OF(levels) - 1)]);
    return true;
}

/* NCCL acts on 0 and 1, and passes over other integers. */
static bool parse_nccl_bit(const struct setting *setting, const char *text, void *field) {
    long long value = 0;
    if (!read_nccl_integer(text, &value)) {
        return parse_word(setting, text, field);
    }
    store_number(setting, field, value == 1);
    return value == 0 || value == 1;
}

/* NCCL passes over a list of one character, such as * or 0. A letter is taken as a prefix. */
static bool parse_interfaces(const struct setting *setting, const char *text, void *field) {
    const bool is_stray = strlen(text) == 1 && !isalpha((unsigned char)text[0]);
    return !is_stray && parse_text(setting, text, field);
}

/* NCCL too cuts off a name that is too long. */
static bool parse_host_id(const struct setting *setting, const char *text, void *field) {
    snprintf(field, setting->bytes, "%s", text);
    return true;
}

#define WORDS(...) ((const struct setting_word[]){__VA_ARGS__, {NULL, 0}})

static const struct setting_type count = {parse_count, "a whole number, 0 or more", NULL};
static const struct setting_type nccl_count = {parse_nccl_count, "a whole number, 0 or more", NULL};
static const struct setting_type optional_count = {parse_optional_count,
                                                   "a whole number, 0 or more", NULL};
static const struct setting_type seconds = {parse_seconds, "seconds, from 0 to 1e9", NULL};
static const struct setting_type list = {parse_text, "a list of at most 1023 characters", NULL};
static const struct setting_type interfaces = {parse_interfaces,
                                               "a list of at most 1023 characters", NULL};
static const struct setting_type path = {parse_text, "a path", NULL};

static const struct setting_type host_id = {parse_host_id, "any text", NULL};
static const struct setting_type names = {parse_text, "names, with commas between them", NULL};
static const struct setting_type host = {parse_text, "an address or a host's name", NULL};
static const struct setting_type address = {parse_text, "host:port", NULL};
static const struct setting_type ports = {parse_ports, "a port, or a range such as 5000-5100",
                                          NULL};
const struct setting_type setting_type_secret = {parse_text, "at most 255 characters", NULL};

static const struct setting_type socket_family = {
    parse_word, "AF_INET or AF_INET6",
    WORDS({"", SOCKET_FAMILY_ANY}, {"AF_INET", SOCKET_FAMILY_V4}, {"AF_INET6", SOCKET_FAMILY_V6})};

static const struct setting_word flag_words[] = {{"0", 0},   {"false", 0}, {"no", 0},
                                                 {"off", 0}, {"1", 1},     {"true", 1},
                                                 {"yes", 1}, {"on", 1},    {NULL, 0}};
static const struct setting_type flag = {parse_word, "0 or 1", flag_words};
static const struct setting_type nccl_flag = {parse_nccl_bit, "0 or 1", flag_words};
static const struct setting_type nccl_nonzero = {parse_nccl_level, "0 or 1", flag_words};
static const struct setting_type optional_flag = {parse_nccl_bit, "0 or 1", WORDS({"", -1})};

static const struct setting_type device = {
    parse_word, "auto or host", WORDS({"auto", DEVICE_CHOICE_AUTO}, {"host", DEVICE_CHOICE_HOST})};

static const struct setting_type replace_gloo = {parse_word, "0, 1 or all",
                                                 WORDS({"0", 0}, {"1", 1}, {"all", 2})};

static const struct setting_type isa = {parse_word, "auto, portable, avx2, avx512 or neon",
                                        WORDS({"auto", ISA_AUTO}, {"portable", ISA_PORTABLE},
                                              {"avx2", ISA_AVX2}, {"avx512", ISA_AVX512},
                                              {"neon", ISA_NEON})};

static const struct setting_type gpu_schedule = {
    parse_word, "auto, each or proxy",
    WORDS({"auto", GPU_SCHEDULE_AUTO}, {"each", GPU_SCHEDULE_EACH}, {"proxy", GPU_SCHEDULE_PROXY})};

static const struct setting_type gpu_waiter = {
    parse_word, "auto, kernel, stream or yield",
    WORDS({"auto", GPU_WAITER_AUTO}, {"kernel", GPU_WAITER_KERNEL}, {"stream", GPU_WAITER_STREAM},
          {"yield", GPU_WAITER_YIELD})};

static const struct setting_type log_level = {parse_word, "error, warn, info or trace",
                                              WORDS({"error", LOG_ERROR}, {"warn", LOG_WARN},
                                                    {"warning", LOG_WARN}, {"info", LOG_INFO},
                                                    {"trace", LOG_TRACE})};

/* NCCL passes over words that it does not know, so job scripts hold more than its manual lists. */
static const struct setting_type nccl_log_level = {
    parse_word, "NONE, VERSION, WARN, INFO or TRACE",
    WORDS({"NONE", LOG_OFF}, {"OFF", LOG_OFF}, {"0", LOG_OFF}, {"VERSION", LOG_ERROR},
          {"ERROR", LOG_ERROR}, {"WARN", LOG_WARN}, {"WARNING", LOG_WARN}, {"INFO", LOG_INFO},
          {"1", LOG_INFO}, {"DEBUG", LOG_INFO}, {"ABORT", LOG_INFO}, {"TRACE", LOG_TRACE})};

/* No pair of GPUs is at NVB, C2C, P2C or PXN here, so each stands for the next level below it. */
static const struct setting_type p2p_level = {
    parse_p2p_level, "LOC, NVL, NVB, C2C, PIX, PXB, P2C, PXN, PHB, SYS or a number",
    WORDS({"", P2P_LEVEL_DEFAULT}, {"LOC", P2P_LEVEL_LOC}, {"NVL", P2P_LEVEL_NVL},
          {"NVB", P2P_LEVEL_NVL}, {"C2C", P2P_LEVEL_NVL}, {"PIX", P2P_LEVEL_PIX},
          {"PXB", P2P_LEVEL_PXB}, {"P2C", P2P_LEVEL_PXB}, {"PXN", P2P_LEVEL_PXB},
          {"PHB", P2P_LEVEL_PHB}, {"SYS", P2P_LEVEL_SYS})};

static const struct setting_type pxn_level = {parse_nccl_level, "0, 1 or 2", WORDS({"", 1})};

static const struct setting_type for_plugin = {parse_text, "what the plugin takes", NULL};
static const struct setting_type library = {parse_text, "a library, or none", NULL};
static const struct setting_type network = {parse_text, "Socket, IB or a plugin's name", NULL};

static const struct setting_type plugin_version = {parse_word, "auto, or 4 to 12",
                                                   WORDS({"auto", 0}, {"4", 4}, {"5", 5}, {"6", 6},
                                                         {"7", 7}, {"8", 8}, {"9", 9}, {"10", 10},
                                                         {"11", 11}, {"12", 12})};

/* ---- Settings ---- */

#define FIELD(member)                                                                              \
    offsetof(struct setting_values, member), sizeof(((struct setting_values *)NULL)->member)
#define NO_FIELD 0, 0
#define IGNORED(name, why)                                                                         \
    { name, NULL, NULL, NO_FIELD, "", why }

static const char no_retries[] = "RONDO_INIT_TIMEOUT and RONDO_NET_TIMEOUT bound the retries.";
static const char no_tuning[] = "It tunes a part of NCCL that Rondo does not have.";

const struct setting setting_table[] = {
    {"RONDO_LOG", NULL, &log_level, FIELD(log.level), "warn", "How much is logged to stderr."},
    {"NCCL_DEBUG", NULL, &nccl_log_level, FIELD(log.nccl_level), "NONE",
     "How much is logged to stdout, in NCCL's format."},
    {"NCCL_DEBUG_FILE", NULL, &path, FIELD(log.nccl_file), "",
     "Sends NCCL_DEBUG's lines to a file. %h is the host and %p the process id."},
    {"NCCL_CONF_FILE", NULL, &path, NO_FIELD, "",
     "A file of settings, read in place of ~/.nccl.conf."},
    {"RONDO_DEVICE", NULL, &device, FIELD(settings.device), "auto",
     "With host, the NCCL interface makes host communicators even where there is a GPU."},
    {"RONDO_REPLACE_GLOO", NULL, &replace_gloo, FIELD(replace_gloo), "0",
     "With 1, which rondo run sets unless you do, PyTorch's Gloo groups use Rondo, except in a job "
     "whose default group uses NCCL. With all, they do there too. Only the environment can set "
     "it."},
    {"RONDO_CACHE_DIR", NULL, &path, NO_FIELD, "",
     "Where the compiled PyTorch backend is kept, in place of ~/.cache/rondo. Only the environment "
     "can set it."},
    {"RONDO_ISA", NULL, &isa, FIELD(settings.isa), "auto",
     "The instruction set for arithmetic on the host."},
    {"RONDO_ALGO", NULL, &list, FIELD(settings.algo), "",
     "The algorithms that may be chosen, by Rondo's names."},
    {"NCCL_ALGO", NULL, &list, FIELD(settings.nccl_algo), "",
     "The algorithms that may be chosen, by NCCL's names."},
    {"NCCL_PROTO", NULL, &list, FIELD(settings.proto), "",
     "The protocols that may be chosen, by NCCL's names."},
    {"RONDO_INIT_TIMEOUT", NULL, &seconds, FIELD(settings.init_timeout), "600",
     "How long a new communicator waits for its ranks. 0 is for ever."},
    {"RONDO_TIMEOUT", NULL, &seconds, FIELD(settings.timeout), "0",
     "How long an operation waits for a peer before it fails. 0 is for ever."},
    {"RONDO_WARN_AFTER", NULL, &seconds, FIELD(settings.warn_after), "60",
     "How long a rank waits before it warns and says whom it waits for."},
    {"RONDO_HOLD_STREAMS", NULL, &seconds, FIELD(settings.hold_streams), "0",
     "How long the program has to abort after a GPU operation fails, before the CUDA context is "
     "failed. 0 is 90 s if it has ever asked for an asynchronous error, and else 2 s."},
    {"RONDO_TRACE", NULL, &path, FIELD(settings.trace), "",
     "Writes a trace for each rank into this folder."},
    {"NCCL_PROXY_PROFILE", NULL, &path, FIELD(settings.proxy_profile), "",
     "As RONDO_TRACE, but the files are named after this one, and lie beside it."},
    {"RONDO_TRACE_MEMORY", NULL, &count, FIELD(settings.trace_megabytes), "16",
     "MiB for the newest events of a trace, rounded down to a power of two."},
    {"NCCL_PROFILER_PLUGIN", NULL, &library, FIELD(settings.profiler_plugin), "",
     "The profiler plugin, by path or by name, or none."},
    {"RONDO_GPU_SCHEDULE", NULL, &gpu_schedule, FIELD(settings.gpu_schedule), "auto",
     "With each, ranks that share a GPU get the blocks and slots of a GPU each, and stage all "
     "data. With proxy, on all ranks, GPU data goes through the proxy as it does across hosts."},
    {"RONDO_GPU_WAIT", NULL, &gpu_waiter, FIELD(settings.gpu_waiter), "auto",
     "What waits for a late rank on one host. With auto, kernels do, unless processes take turns "
     "on a GPU or threads outnumber its hardware queues. With kernel they do even then, which is "
     "slow and can deadlock such threads. With yield, streams wait, and a process hands a shared "
     "GPU over even while its other streams wait for that one."},
    {"RONDO_GPU_STAGING", NULL, &flag, FIELD(settings.gpu_staging), "0",
     "Stages all GPU data, even within one CUDA context or in memory from ncclMemAlloc."},
    {"NCCL_P2P_DISABLE", NULL, &nccl_flag, FIELD(settings.p2p_disable), "0",
     "Ranks on different GPUs exchange data through host memory. Ranks that share one do so only "
     "with RONDO_GPU_SCHEDULE=each."},
    {"NCCL_P2P_LEVEL", NULL, &p2p_level, FIELD(settings.p2p_level), "",
     "GPUs that are further apart use host memory: NVL is NVLink, PIX or 1 one PCI switch, PXB or "
     "2 several, PHB or 3 one NUMA node, and SYS or 4 any. LOC or 0 acts as NCCL_P2P_DISABLE=1. "
     "Unset, it is PXB, or SYS for two GPUs on an AMD CPU."},
    {"NCCL_PXN_DISABLE", NULL, &nccl_flag, FIELD(settings.pxn_disable), "0",
     "Keeps all-to-all, gather, scatter and grouped sends from relaying data through other ranks."},
    {"NCCL_P2P_PXN_LEVEL", NULL, &pxn_level, FIELD(pxn_level), "2",
     "0 acts as NCCL_PXN_DISABLE=1. Other levels relay where it pays."},
    {"NCCL_SHM_DISABLE", NULL, &nccl_flag, FIELD(settings.shm_disable), "0",
     "Ranks on one host use the network too. GPU ranks do so only with NCCL_P2P_DISABLE=1."},
    {"NCCL_MAX_CTAS", "NCCL_MAX_NCHANNELS", &nccl_count, FIELD(settings.max_blocks), "0",
     "The most thread blocks that one kernel may use. It only lowers Rondo's own limit, which on "
     "one host is 32 with a GPU each and 64 on a shared one. 0 sets no limit."},
    {"NCCL_MIN_NCHANNELS", NULL, &nccl_count, NO_FIELD, "0",
     "If it equals NCCL_MAX_NCHANNELS, as when both are set to fix NCCL's bits, that caps "
     "nothing."},
    {"NCCL_COMM_BLOCKING", NULL, &optional_flag, FIELD(settings.blocking), "",
     "Makes every communicator blocking (1) or non-blocking (0), whatever its config says."},
    {"RONDO_NETWORK", NULL, &flag, FIELD(settings.network), "1",
     "With 0, a unique id opens no port, and all its ranks must be on one host."},
    {"RONDO_ROOT", NULL, &address, FIELD(settings.root), "",
     "Where rank 0 listens when a job starts from its launcher's environment."},
    {"NCCL_COMM_ID", NULL, &address, FIELD(settings.comm_id), "",
     "Where rank 0 listens for the job's first communicator, whose id then need not be passed."},
    {"RONDO_SECRET", NULL, &setting_type_secret, FIELD(settings.secret), "",
     "What ranks prove that they know when no unique id is passed. It replaces the uid and the "
     "user's key."},
    {"RONDO_ENCRYPT", NULL, &flag, FIELD(settings.encryption.is_on), "0",
     "Encrypts all traffic between hosts with TLS 1.3, keyed by the job's secret."},
    {"NCCL_HOSTID", NULL, &host_id, FIELD(settings.host_id), "",
     "Names this host. Ranks that differ in it use the network."},
    {"NCCL_SOCKET_IFNAME", NULL, &interfaces, FIELD(settings.socket_interfaces), "",
     "The network interfaces to use, by prefix. A leading ^ excludes, and = takes whole names."},
    {"GLOO_SOCKET_IFNAME", NULL, &names, FIELD(gloo_interfaces), "",
     "The network interfaces to use, by whole names, if NCCL_SOCKET_IFNAME is unset."},
    {"RONDO_PUBLIC_ADDRESS", NULL, &host, FIELD(settings.public_address), "",
     "The address at which other hosts reach this one, from behind a NAT that forwards "
     "RONDO_PORTS."},
    {"NCCL_SOCKET_FAMILY", NULL, &socket_family, FIELD(settings.socket_family), "",
     "Uses only IPv4 or only IPv6."},
    {"RONDO_PORTS", NULL, &ports, FIELD(settings.ports), "",
     "The TCP ports on which Rondo may listen. Each process takes one."},
    {"RONDO_NET_TIMEOUT", NULL, &seconds, FIELD(settings.net_timeout), "15",
     "How long a link may deliver nothing before it counts as cut. Outages of up to half of it are "
     "survived. With 0, only TCP gives up."},
    {"RONDO_CHANNELS", "NCCL_NSOCKS_PERTHREAD", &count, FIELD(settings.channels), "0",
     "Connections for the large messages of a link to another host, up to 8. 0 is one for each "
     "spare "
     "NIC. Helper threads multiply them."},
    {"NCCL_SOCKET_NTHREADS", NULL, &optional_count, FIELD(settings.socket_threads), "",
     "Helper threads for each direction of large messages over TCP, up to 8. A process shares them "
     "among its links. Unset, a rank has one thread for each spare core, and 8 at most."},
    {"NCCL_NET", NULL, &network, FIELD(settings.net), "",
     "The network that must be used between hosts."},
    {"NCCL_NET_PLUGIN", NULL, &list, FIELD(settings.net_plugin), "",
     "The network plugins to try, by path or by name, or none."},
    {"RONDO_NET_PLUGIN_VERSION", NULL, &plugin_version, FIELD(settings.net_plugin_version), "auto",
     "The version of the ABI through which a network plugin is used."},
    {"NCCL_NET_GDR_LEVEL", NULL, &p2p_level, FIELD(settings.net_gdr_level), "",
     "A NIC that is further from the GPU than this goes through host memory, and does not use "
     "GPUDirect. The levels are those of NCCL_P2P_LEVEL, and LOC or 0 turns GPUDirect off. Unset, "
     "it is PXB."},
    {"NCCL_IB_DISABLE", NULL, &nccl_nonzero, FIELD(settings.ib_disable), "0",
     "Keeps Rondo from loading its UCX plugin unless NCCL_NET_PLUGIN names it."},
    {"NCCL_IB_HCA", NULL, &for_plugin, NO_FIELD, "", "The RDMA cards and ports that may be used."},
    {"NCCL_IB_PCI_RELAXED_ORDERING", NULL, &for_plugin, NO_FIELD, "2",
     "PCI relaxed ordering for RDMA: 0 is off, 1 is on, and 2 lets UCX choose."},
    {"NCCL_IB_GID_INDEX", NULL, &for_plugin, NO_FIELD, "", "The GID that RoCE uses."},
    {"NCCL_IB_TC", NULL, &for_plugin, NO_FIELD, "", "The traffic class of RDMA packets."},
    {"NCCL_IB_SL", NULL, &for_plugin, NO_FIELD, "", "The service level of RDMA packets."},

    IGNORED("NCCL_DEBUG_SUBSYS", "The log is not divided by subsystem."),
    IGNORED("NCCL_MULTI_RANK_GPU_ENABLE", "Ranks may always share a GPU."),
    IGNORED("NCCL_CHECK_POINTERS", "Rondo's checks are always on."),
    IGNORED("NCCL_GRAPH_MIXING_SUPPORT", "Graph replays and direct calls may always be mixed."),
    IGNORED("NCCL_SOCKET_RETRY_CNT", no_retries),
    IGNORED("NCCL_SOCKET_RETRY_SLEEP_MSEC", no_retries),
    IGNORED("NCCL_IB_TIMEOUT", "UCX has its own, UCX_RC_TIMEOUT."),
    IGNORED("NCCL_TUNER_PLUGIN", "Only network and profiler plugins are loaded."),
    IGNORED("NCCL_BUFFSIZE", no_tuning),
    IGNORED("NCCL_MIN_CTAS", no_tuning),
    IGNORED("NCCL_CUMEM_ENABLE", no_tuning),
    IGNORED("NCCL_NVLS_ENABLE", no_tuning),
    IGNORED("NCCL_LAUNCH_ORDER_IMPLICIT", no_tuning),
    IGNORED("NCCL_RUNTIME_CONNECT", no_tuning),
    IGNORED("NCCL_RAS_ENABLE", no_tuning),
    IGNORED("NCCL_RAS_ADDR", no_tuning),
};

const size_t setting_count = COUNT_OF(setting_table);

const struct setting_type *setting_type_under(const struct setting *setting, const char *name) {
    return setting->type == &count && !is_rondo_name(name) ? &nccl_count : setting->type;
}

static bool is_text(const struct setting_type *type) {
    return type && type != &for_plugin &&
           (type->parse == parse_text || type == &interfaces || type == &host_id);
}

bool setting_read_integer(const struct setting *setting, const char *name, const char *text,
                          int64_t *value) {
    const struct setting_type *type = setting_type_under(setting, name);
    const bool is_flag = type && type->words == flag_words;
    if (is_flag || type == &count || type == &nccl_count || type == &optional_count) {
        const struct setting as_int = {.type = type, .bytes = sizeof(int)};
        int number = 0;
        const bool is_read = type->parse(&as_int, text, &number);
        *value = number;
        return is_read && number >= 0;
    }
    char *end = NULL;
    errno = 0;
    *value = strtoll(text, &end, type == &seconds || type == &ports ? 10 : 0);
    return !is_text(type) && end != text && !*end && errno == 0;
}
