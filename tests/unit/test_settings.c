#include "config/settings.h"
#include "config/table.h"
#include "support/capture.h"
#include "support/harness.h"

#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static struct settings load(void) {
    struct settings settings;
    CHECK_THAT(settings_load(&settings) == RONDO_OK, "%s", rondo_last_error());
    return settings;
}

static const char *warnings_of_two_loads(void) {
    const struct capture capture = capture_begin(STDERR_FILENO);
    struct settings settings;
    const bool loaded = settings_load(&settings) == RONDO_OK;
    const bool loaded_again = settings_load(&settings) == RONDO_OK;
    const char *text = capture_end(capture);
    CHECK_THAT(loaded && loaded_again, "%s", text);
    return text;
}

static void set_conf_bytes(const char *bytes, size_t length) {
    const int file = memfd_create("nccl.conf", 0);
    CHECK_EQUAL(write(file, bytes, length), length);
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    setenv("NCCL_CONF_FILE", path, 1);
}

static void set_conf(const char *text) {
    set_conf_bytes(text, strlen(text));
}

static void defaults(void) {
    if (access("/etc/nccl.conf", F_OK) == 0) {
        test_skip("this machine has an /etc/nccl.conf");
    }
    const struct settings settings = load();
    CHECK(settings.device == DEVICE_CHOICE_AUTO && settings.isa == ISA_AUTO);
    CHECK(!settings.algo[0] && !settings.nccl_algo[0] && !settings.proto[0]);
    CHECK(settings.init_timeout == 600 && settings.timeout == 0 && settings.warn_after == 60);
    CHECK(settings.gpu_schedule == GPU_SCHEDULE_AUTO && !settings.gpu_staging);
    CHECK(!settings.p2p_disable && !settings.shm_disable);
    CHECK(settings.max_blocks == 0 && settings.blocking == -1);
}

static void every_default_parses(void) {
    for (size_t i = 0; i < setting_count; i++) {
        const struct setting *setting = &setting_table[i];
        struct setting_values values;
        CHECK_THAT(setting->bytes == 0 || setting->type->parse(setting, setting->default_value,
                                                               (char *)&values + setting->offset),
                   "%s", setting->name);
    }
}

static void every_field_is_read(void) {
    setenv("RONDO_DEVICE", "Host", 1);
    setenv("RONDO_ISA", " portable\r", 1);
    setenv("RONDO_ALGO", "ring", 1);
    setenv("NCCL_ALGO", "^NVLS", 1);
    setenv("NCCL_PROTO", "LL,Simple", 1);
    setenv("RONDO_INIT_TIMEOUT", "0", 1);
    setenv("RONDO_TIMEOUT", "0.25", 1);
    setenv("RONDO_WARN_AFTER", "1e2", 1);
    setenv("RONDO_GPU_SCHEDULE", "each", 1);
    setenv("RONDO_GPU_WAIT", "yield", 1);
    setenv("RONDO_GPU_STAGING", "true", 1);
    setenv("NCCL_P2P_DISABLE", "1", 1);
    setenv("NCCL_SHM_DISABLE", "1", 1);
    setenv("NCCL_MAX_CTAS", "0x10", 1);
    setenv("NCCL_COMM_BLOCKING", "0", 1);
    const struct settings settings = load();
    CHECK(settings.device == DEVICE_CHOICE_HOST && settings.isa == ISA_PORTABLE);
    CHECK(strcmp(settings.algo, "ring") == 0 && strcmp(settings.nccl_algo, "^NVLS") == 0);
    CHECK(strcmp(settings.proto, "LL,Simple") == 0);
    CHECK(settings.init_timeout == 0 && settings.timeout == 0.25 && settings.warn_after == 100);
    CHECK(settings.gpu_schedule == GPU_SCHEDULE_EACH && settings.gpu_staging);
    CHECK(settings.gpu_waiter == GPU_WAITER_YIELD);
    CHECK(settings.p2p_disable && settings.shm_disable);
    CHECK(settings.max_blocks == 16 && settings.blocking == 0);
}

static void the_lowest_p2p_level_disables_p2p(void) {
    setenv("NCCL_P2P_DISABLE", "0", 1);
    setenv("NCCL_P2P_LEVEL", "NVL", 1);
    CHECK(!load().p2p_disable);
    setenv("NCCL_P2P_LEVEL", "LOC", 1);
    CHECK(load().p2p_disable);
}

static void p2p_levels_are_nccls(void) {
    CHECK_EQUAL(load().p2p_level, P2P_LEVEL_DEFAULT);
    static const struct {
        const char *text;
        enum p2p_level level;
    } rows[] = {{"NVL", P2P_LEVEL_NVL}, {"NVB", P2P_LEVEL_NVL},   {"PIX", P2P_LEVEL_PIX},
                {"PXB", P2P_LEVEL_PXB}, {"PXN", P2P_LEVEL_PXB},   {"PHB", P2P_LEVEL_PHB},
                {"SYS", P2P_LEVEL_SYS}, {"0", P2P_LEVEL_LOC},     {"1", P2P_LEVEL_PIX},
                {"2", P2P_LEVEL_PXB},   {"3", P2P_LEVEL_PHB},     {"4", P2P_LEVEL_SYS},
                {"99", P2P_LEVEL_SYS},  {"-1", P2P_LEVEL_DEFAULT}};
    for (size_t i = 0; i < LENGTH(rows); i++) {
        setenv("NCCL_P2P_LEVEL", rows[i].text, 1);
        CHECK_THAT(load().p2p_level == rows[i].level, "misread: %s", rows[i].text);
    }
}

static void a_malformed_value_is_named(void) {
    char too_long[SETTING_LIST_BYTES + 1] = "";
    memset(too_long, 'x', SETTING_LIST_BYTES);
    const char *const rows[][3] = {
        {"RONDO_DEVICE", "cpu", "auto or host"},
        {"RONDO_LOG", "loud", "error, warn, info or trace"},
        {"RONDO_TIMEOUT", "30s", "seconds"},
        {"RONDO_TIMEOUT", "1,5", "seconds"},
        {"RONDO_TIMEOUT", "-1", "seconds"},
        {"RONDO_TIMEOUT", "nan", "seconds"},
        {"RONDO_TIMEOUT", "1e300", "seconds"},
        {"RONDO_NETWORK", "0x1", "0 or 1"},
        {"RONDO_CHANNELS", "-2", "whole number"},
        {"RONDO_CHANNELS", "1.5", "whole number"},
        {"RONDO_TRACE_MEMORY", "4294967297", "whole number"},
        {"RONDO_ALGO", too_long, "1023 characters"},
    };
    for (size_t i = 0; i < LENGTH(rows); i++) {
        setenv(rows[i][0], rows[i][1], 1);
        struct settings settings;
        CHECK_EQUAL(settings_load(&settings), RONDO_ERROR_ARGUMENT);
        for (size_t part = 0; part < LENGTH(rows[i]); part++) {
            CHECK_CONTAINS(rondo_last_error(), rows[i][part]);
        }
        unsetenv(rows[i][0]);
    }
}

static void a_malformed_value_names_its_file(void) {
    set_conf("RONDO_TIMEOUT=soon\n");
    struct settings settings;
    CHECK_EQUAL(settings_load(&settings), RONDO_ERROR_ARGUMENT);
    CHECK_CONTAINS(rondo_last_error(), getenv("NCCL_CONF_FILE"));
}

static void an_unknown_name_gets_one_warning(void) {
    setenv("RONDO_TIMOUT", "5", 1);
    setenv("RONDO_DEBUG", "INFO", 1);
    setenv("NCCL_SOMETHING_NEW", "1", 1);
    setenv("NCCL_IB_HCA", "^=mlx5_0:1", 1);
    const char *text = warnings_of_two_loads();
    CHECK_EQUAL(occurrences(text, "\n"), 2);
    CHECK_CONTAINS(text, "RONDO_TIMOUT in the environment is not a setting");
    CHECK_CONTAINS(text, "the nearest is RONDO_TIMEOUT\n");
    CHECK_CONTAINS(text, "the nearest is NCCL_DEBUG\n");
}

static void the_environment_outranks_a_file(void) {
    set_conf("RONDO_TIMEOUT=1\nRONDO_WARN_AFTER=2\nRONDO_WARN_AFTER=3\n"
             "RONDO_INIT_TIMEOUT=4\nNCCL_MAX_CTAS=5\n");
    setenv("RONDO_TIMEOUT", "6", 1);
    setenv("RONDO_INIT_TIMEOUT", "", 1);
    setenv("NCCL_MAX_NCHANNELS", "7", 1);
    const struct settings settings = load();
    CHECK(settings.timeout == 6 && settings.warn_after == 2 && settings.init_timeout == 600);
    CHECK_EQUAL(settings.max_blocks, 7);
    setenv("NCCL_MAX_CTAS", "8", 1);
    CHECK_EQUAL(load().max_blocks, 8);
}

static void a_named_file_replaces_the_one_at_home(void) {
    char home[] = "/tmp/rondo-test-XXXXXX";
    CHECK(mkdtemp(home));
    char path[64];
    snprintf(path, sizeof path, "%s/.nccl.conf", home);
    FILE *file = fopen(path, "w");
    CHECK(file && fputs("RONDO_TIMEOUT=1\n", file) >= 0 && fclose(file) == 0);
    setenv("HOME", home, 1);
    const double from_home = load().timeout;
    set_conf("RONDO_WARN_AFTER=2\n");
    const struct settings from_named = load();
    CHECK(unlink(path) == 0 && rmdir(home) == 0);
    CHECK(from_home == 1 && from_named.timeout == 0 && from_named.warn_after == 2);
}

static void files_as_people_save_them(void) {
    static const char *const texts[] = {
        "NCCL_ALGO=ring;allreduce:^tree\nRONDO_TIMEOUT=5",
        "NCCL_ALGO=ring;allreduce:^tree\r\nRONDO_TIMEOUT=5\r\n",
        "NCCL_ALGO=ring;allreduce:^tree\rRONDO_TIMEOUT=5\r",
        "\xef\xbb\xbfNCCL_ALGO=ring;allreduce:^tree\nRONDO_TIMEOUT=5\n",
        "\n  NCCL_ALGO = ring;allreduce:^tree \n\t\n\tRONDO_TIMEOUT\t=\t5\t\n\n",
        "# RONDO_TIMEOUT=9\n  # Caf\xe9\nNCCL_ALGO=ring;allreduce:^tree # why\nRONDO_TIMEOUT=5\n",
        "export NCCL_ALGO=\"ring;allreduce:^tree\" # why\nexport\tRONDO_TIMEOUT='5'\n",
    };
    for (size_t i = 0; i < LENGTH(texts); i++) {
        set_conf(texts[i]);
        CHECK_EQUAL(strlen(warnings_of_two_loads()), 0);
        const struct settings settings = load();
        CHECK_THAT(settings.timeout == 5 && strcmp(settings.nccl_algo, "ring;allreduce:^tree") == 0,
                   "misread: %s", texts[i]);
    }
}

static void check_one_warning(const char *part) {
    const char *text = warnings_of_two_loads();
    CHECK_CONTAINS(text, part);
    CHECK_EQUAL(occurrences(text, "\n"), 1);
}

static void what_cannot_be_read_gets_one_warning(void) {
    set_conf("# fine\r\nNCCL_DEBUG INFO\r\nRONDO_TIMEOUT=5\r\n");
    check_one_warning("line 2: ignoring it, since it is not NAME=VALUE");
    CHECK(load().timeout == 5);
    static const char utf16[] = "\xff\xfeN\0C\0C\0L\0";
    set_conf_bytes(utf16, sizeof utf16 - 1);
    check_one_warning("not UTF-8");
    setenv("NCCL_CONF_FILE", "no/such/file", 1);
    check_one_warning("no/such/file: No such file");
    setenv("NCCL_CONF_FILE", "tests", 1);
    check_one_warning("tests: Is a directory");
}

static void a_line_without_its_equals_sign_shows_no_secret(void) {
    set_conf("RONDO_SECRET: c2VzYW1lcw==\n");
    const char *text = warnings_of_two_loads();
    CHECK_CONTAINS(text, "line 1: ignoring it, since it is not NAME=VALUE");
    CHECK(!strstr(text, "c2VzYW1lcw"));
}

static void spaces_may_follow_gloos_name(void) {
    unsetenv("NCCL_SOCKET_IFNAME");
    set_conf("GLOO_SOCKET_IFNAME = eth7\n");
    const struct settings settings = load();
    CHECK_CONTAINS(settings.socket_interfaces, "=eth7");
}

static void nccl_values_mean_what_they_do_in_nccl(void) {
    static const struct {
        const char *name;
        const char *value;
        struct meaning {
            bool p2p_disable;
            bool pxn_disable;
            bool ib_disable;
            bool nonblocking;
            int max_blocks;
            int channels;
        } meaning;
    } rows[] = {
        {"NCCL_P2P_DISABLE", "0x1", {.p2p_disable = true}},
        {"NCCL_P2P_DISABLE", "1;", {.p2p_disable = true}},
        {"NCCL_P2P_LEVEL", "00", {.p2p_disable = true}},
        {"NCCL_P2P_LEVEL", "NVB", {0}},
        {"NCCL_P2P_LEVEL", "PXN", {0}},
        {"NCCL_P2P_LEVEL", "6", {0}},
        {"NCCL_PXN_DISABLE", "+1", {.pxn_disable = true}},
        {"NCCL_P2P_PXN_LEVEL", "-1", {0}},
        {"NCCL_IB_DISABLE", "2", {.ib_disable = true}},
        {"NCCL_COMM_BLOCKING", "0x0", {.nonblocking = true}},
        {"NCCL_MAX_CTAS", "4.5", {.max_blocks = 4}},
        {"NCCL_MAX_CTAS", "4294967297", {.max_blocks = INT_MAX}},
        {"NCCL_MAX_NCHANNELS", "-2", {0}},
        {"NCCL_NSOCKS_PERTHREAD", "-2", {0}},
        {"NCCL_NSOCKS_PERTHREAD", "4 sockets", {.channels = 4}},
    };
    for (size_t i = 0; i < LENGTH(rows); i++) {
        setenv(rows[i].name, rows[i].value, 1);
        CHECK_EQUAL(strlen(warnings_of_two_loads()), 0);
        const struct settings got = load();
        const struct meaning meaning = {got.p2p_disable,   got.pxn_disable, got.ib_disable,
                                        got.blocking == 0, got.max_blocks,  got.channels};
        CHECK_THAT(memcmp(&meaning, &rows[i].meaning, sizeof meaning) == 0, "misread: %s=%s",
                   rows[i].name, rows[i].value);
        unsetenv(rows[i].name);
    }
}

static void a_pinned_channel_count_caps_nothing(void) {
    setenv("NCCL_MAX_NCHANNELS", "8", 1);
    setenv("NCCL_MIN_NCHANNELS", "1", 1);
    CHECK_EQUAL(load().max_blocks, 8);
    setenv("NCCL_MAX_NCHANNELS", "1", 1);
    CHECK_EQUAL(load().max_blocks, 0);
    set_conf("NCCL_MAX_CTAS=4\n");
    CHECK_EQUAL(load().max_blocks, 4);
    setenv("NCCL_MAX_CTAS", "1", 1);
    CHECK_EQUAL(load().max_blocks, 1);
}

static void long_nccl_values_are_taken(void) {
    char value[2 * SETTING_LIST_BYTES] = "";
    memset(value, 'x', sizeof value - 1);
    setenv("NCCL_HOSTID", value, 1);
    value[1000] = '\0';
    setenv("NCCL_SOCKET_IFNAME", value, 1);
    const struct settings settings = load();
    CHECK_EQUAL(strlen(settings.host_id), 1023);
    CHECK_EQUAL(strlen(settings.socket_interfaces), 1000);
}

static void a_malformed_nccl_value_gets_one_warning(void) {
    static const char *const rows[][2] = {
        {"NCCL_DEBUG", "INF"},
        {"NCCL_P2P_DISABLE", "2"},
        {"NCCL_P2P_DISABLE", "\"1\""},
        {"NCCL_P2P_LEVEL", "near"},
        {"NCCL_SHM_DISABLE", "maybe"},
        {"NCCL_COMM_BLOCKING", "2"},
        {"NCCL_SOCKET_FAMILY", "IPv4"},
        {"NCCL_MAX_CTAS", "-1"},
        {"NCCL_NSOCKS_PERTHREAD", "many"},
        {"NCCL_SOCKET_IFNAME", "*"},
    };
    for (size_t i = 0; i < LENGTH(rows); i++) {
        setenv(rows[i][0], rows[i][1], 1);
        check_one_warning(rows[i][0]);
    }
    set_conf("RONDO_CHANNELS=3\n");
    const struct settings settings = load();
    CHECK(!settings.p2p_disable && !settings.shm_disable && settings.blocking == -1);
    CHECK(settings.socket_family == SOCKET_FAMILY_ANY && settings.max_blocks == 0);
    CHECK_EQUAL(settings.channels, 3);
}

static void no_nccl_value_is_fatal(void) {
    char too_long[SETTING_PATH_BYTES + 1] = "";
    memset(too_long, '7', SETTING_PATH_BYTES);
    const char *const values[] = {"-7", "%s%n", "'", too_long};
    for (size_t each = 0; each < LENGTH(values); each++) {
        for (size_t i = 0; i < setting_count; i++) {
            const struct setting *setting = &setting_table[i];
            if (setting->name[0] == 'N') {
                setenv(setting->name, values[each], 1);
            }
            if (setting->alias && setting->alias[0] == 'N') {
                setenv(setting->alias, values[each], 1);
            }
        }
        warnings_of_two_loads();
    }
}

static void a_line_that_is_not_used_gets_one_warning(void) {
    static const char *const rows[][2] = {
        {"nccl_debug=INFO\n", "line 1: ignoring \"nccl_debug\""},
        {"\nFI_PROVIDER=efa\n", "line 2: ignoring \"FI_PROVIDER\""},
        {"set RONDO_TIMEOUT=5\n", "line 1: ignoring it, since it is not NAME=VALUE"},
        {"=5\n", "line 1: ignoring \"\""},
        {"RONDO_TIMEOUT=5\nRONDO_TIMEOUT=6\n", "line 2: ignoring \"RONDO_TIMEOUT\": an earlier"},
        {"NCCL_CONF_FILE=other\n", "only in the environment"},
        {"NCCL_ALGO='Ring' NCCL_PROTO=LL\n", "line 1: ignoring what follows"},
        {"NCCL_DEBUGG=INFO\nNCCL_BUFFSIZE=1\n", "does not: NCCL_DEBUGG, NCCL_BUFFSIZE\n"},
    };
    for (size_t i = 0; i < LENGTH(rows); i++) {
        set_conf(rows[i][0]);
        check_one_warning(rows[i][1]);
    }
}

static void a_warning_shows_no_secret(void) {
    set_conf("RONDO_SECRET hunter2\nrondo_secret=hunter2\n");
    const char *text = warnings_of_two_loads();
    CHECK_EQUAL(occurrences(text, "\n"), 2);
    CHECK(!strstr(text, "hunter2"));
}

static void *load_often(void *unused) {
    for (int i = 0; i < 200; i++) {
        CHECK(load().timeout == 5);
    }
    return unused;
}

static void threads_load_at_once(void) {
    set_conf("RONDO_TIMEOUT=5\n");
    pthread_t threads[8];
    for (size_t i = 0; i < LENGTH(threads); i++) {
        CHECK(pthread_create(&threads[i], NULL, load_often, NULL) == 0);
    }
    for (size_t i = 0; i < LENGTH(threads); i++) {
        pthread_join(threads[i], NULL);
    }
}

static void print_setting(const struct setting_description *setting, void *context) {
    (void)context;
    dprintf(STDOUT_FILENO, "%s=%s (%s) from %s%s\n", setting->name, setting->value,
            setting->default_value, setting->origin ? setting->origin : "nowhere",
            setting->ignored ? ", ignored" : "");
}

static void descriptions_give_the_value_in_force(void) {
    set_conf("RONDO_TIMEOUT=5\n");
    setenv("NCCL_MAX_NCHANNELS", "4", 1);
    setenv("NCCL_SOMETHING_NEW", "x", 1);
    const struct capture capture = capture_begin(STDOUT_FILENO);
    CHECK_EQUAL(settings_describe(print_setting, NULL), RONDO_OK);
    const char *text = capture_end(capture);
    CHECK_CONTAINS(text, "RONDO_TIMEOUT=5 (0) from /proc/self/fd/");
    CHECK_CONTAINS(text, "RONDO_WARN_AFTER=60 (60) from nowhere\n");
    CHECK_CONTAINS(text, "NCCL_MAX_CTAS=4 (0) from the environment\n");
    CHECK_CONTAINS(text, "NCCL_SOMETHING_NEW=x () from the environment, ignored\n");
    CHECK(!strstr(text, "NCCL_MAX_NCHANNELS"));
}

static void the_manual_matches_the_table(void) {
    const char *manual = text_of_file("docs/reference/settings.md");
    int rows = 0;
    for (size_t i = 0; i < setting_count; i++) {
        const struct setting *setting = &setting_table[i];
        if (setting->type) {
            char row[512];
            snprintf(row, sizeof row, "\n| `%s%s%s` | %s | %s | %s |\n", setting->name,
                     setting->alias ? "` or `" : "", setting->alias ? setting->alias : "",
                     setting->type->accepted,
                     setting->default_value[0] ? setting->default_value : "unset", setting->help);
            CHECK_THAT(strstr(manual, row), "docs/reference/settings.md lacks this row:%s", row);
            rows++;
        }
    }
    CHECK_EQUAL(occurrences(manual, "\n| `RONDO_") + occurrences(manual, "\n| `NCCL_") +
                    occurrences(manual, "\n| `GLOO_"),
                rows);
}

static void the_compatibility_table_has_each_nccl_setting(void) {
    const char *table = strstr(text_of_file("docs/reference/nccl.md"), "\n| Name | Status |");
    CHECK(table);
    for (size_t i = 0; i < setting_count; i++) {
        const struct setting *setting = &setting_table[i];
        if (setting->name[0] == 'N') {
            char name[64];
            snprintf(name, sizeof name, "`%s`", setting->name);
            const char *row = strstr(table, name);
            CHECK_THAT(row, "docs/reference/nccl.md lacks %s", name);
            const bool works = setting->type && !strstr(setting->help, "Has no effect");
            const char *status = works ? "| works |" : "| ignored |";
            CHECK_THAT(strstr(row, status) == strchr(row, '|'), "%s should say %s", name, status);
        }
    }
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(defaults),
        CASE(every_default_parses),
        CASE(every_field_is_read),
        CASE(the_lowest_p2p_level_disables_p2p),
        CASE(p2p_levels_are_nccls),
        CASE(a_malformed_value_is_named),
        CASE(a_malformed_value_names_its_file),
        CASE(an_unknown_name_gets_one_warning),
        CASE(the_environment_outranks_a_file),
        CASE(a_named_file_replaces_the_one_at_home),
        CASE(files_as_people_save_them),
        CASE(what_cannot_be_read_gets_one_warning),
        CASE(a_line_without_its_equals_sign_shows_no_secret),
        CASE(spaces_may_follow_gloos_name),
        CASE(nccl_values_mean_what_they_do_in_nccl),
        CASE(a_pinned_channel_count_caps_nothing),
        CASE(long_nccl_values_are_taken),
        CASE(a_malformed_nccl_value_gets_one_warning),
        CASE(no_nccl_value_is_fatal),
        CASE(a_line_that_is_not_used_gets_one_warning),
        CASE(a_warning_shows_no_secret),
        CASE(threads_load_at_once),
        CASE(descriptions_give_the_value_in_force),
        CASE(the_manual_matches_the_table),
        CASE(the_compatibility_table_has_each_nccl_setting),
    };
    clearenv();
    return RUN_CASES(cases, argc, argv);
}
