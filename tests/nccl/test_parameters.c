/* The ncclParam calls, and the native calls under them. */
#include "support/capture.h"
#include "world.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static ncclParamHandle_t bind_key(const char *key) {
    ncclParamHandle_t handle;
    CHECK_SUCCESS(ncclParamBind(&handle, key));
    return handle;
}

static void check_text(const char *key, const char *expected) {
    const char *by_handle;
    const char *by_key;
    int length;
    CHECK_SUCCESS(ncclParamGetStr(bind_key(key), &by_handle));
    CHECK_SUCCESS(ncclParamGetParameter(key, &by_key, &length));
    CHECK_THAT(strcmp(by_handle, expected) == 0, "%s is %s", key, by_handle);
    CHECK(strcmp(by_key, expected) == 0 && length == (int)strlen(expected));
}

static void values_come_from_the_environment_a_file_or_the_default(void) {
    char path[] = "/tmp/rondo-settings-XXXXXX";
    const int file = mkstemp(path);
    CHECK(dprintf(file, "NCCL_ALGO=tree\nNCCL_PROTO=LL\n") > 0 && close(file) == 0);
    setenv("NCCL_CONF_FILE", path, 1);
    setenv("NCCL_PROTO", "Simple", 1);
    setenv("NCCL_NSOCKS_PERTHREAD", "4", 1);
    setenv("NCCL_P2P_LEVEL", "nonsense", 1);
    setenv("RONDO_SECRET", "swordfish", 1);
    unsetenv("RONDO_WARN_AFTER");
    check_text("NCCL_ALGO", "tree");
    check_text("NCCL_PROTO", "Simple");
    check_text("RONDO_CHANNELS", "4");
    check_text("NCCL_NSOCKS_PERTHREAD", "4");
    check_text("NCCL_P2P_LEVEL", "");
    check_text("RONDO_SECRET", "(hidden)");
    check_text("RONDO_WARN_AFTER", "60");
    CHECK(unlink(path) == 0);
}

#define CHECK_GETTER(suffix, type, handle, expected)                                               \
    do {                                                                                           \
        type values[2] = {0, 1};                                                                   \
        CHECK_SUCCESS(ncclParamGet##suffix(handle, values));                                       \
        CHECK(values[0] == (expected) && values[1] == 1);                                          \
    } while (0)

static void integers_are_given_where_they_fit(void) {
    ncclParamHandle_t blocks = bind_key("NCCL_MAX_CTAS");
    setenv("NCCL_MAX_CTAS", "0xc8", 1);
    CHECK_GETTER(U8, uint8_t, blocks, 200);
    CHECK_GETTER(U16, uint16_t, blocks, 200);
    CHECK_GETTER(U32, uint32_t, blocks, 200);
    CHECK_GETTER(U64, uint64_t, blocks, 200);
    CHECK_GETTER(I16, int16_t, blocks, 200);
    CHECK_GETTER(I32, int32_t, blocks, 200);
    CHECK_GETTER(I64, int64_t, blocks, 200);
    CHECK_EQUAL(ncclParamGetI8(blocks, &(int8_t){0}), ncclInvalidArgument);
    CHECK_CONTAINS(ncclGetLastError(NULL), "NCCL_MAX_CTAS is 200");

    setenv("RONDO_GPU_STAGING", "yes", 1);
    CHECK_GETTER(I8, int8_t, bind_key("RONDO_GPU_STAGING"), 1);
    setenv("NCCL_IB_GID_INDEX", "-1", 1);
    CHECK_GETTER(I32, int32_t, bind_key("NCCL_IB_GID_INDEX"), -1);
    CHECK_EQUAL(ncclParamGetU64(bind_key("NCCL_IB_GID_INDEX"), &(uint64_t){0}),
                ncclInvalidArgument);

    static const char *const others[][2] = {{"RONDO_SECRET", "12345"},
                                            {"NCCL_HOSTID", "7"},
                                            {"RONDO_TIMEOUT", "0.5"},
                                            {"NCCL_SOCKET_NTHREADS", ""}};
    for (size_t i = 0; i < LENGTH(others); i++) {
        setenv(others[i][0], others[i][1], 1);
        CHECK_EQUAL(ncclParamGetI64(bind_key(others[i][0]), &(int64_t){0}), ncclInvalidArgument);
        CHECK(!strstr(ncclGetLastError(NULL), "12345"));
    }
}

static void raw_values_need_room(void) {
    setenv("NCCL_MAX_CTAS", "8", 1);
    setenv("NCCL_ALGO", "ring", 1);
    int32_t number;
    char text[5];
    int length;
    CHECK_SUCCESS(ncclParamGet(bind_key("NCCL_MAX_CTAS"), &number, sizeof number, &length));
    CHECK(number == 8 && length == 4);
    CHECK_SUCCESS(ncclParamGet(bind_key("NCCL_ALGO"), text, sizeof text, &length));
    CHECK(strcmp(text, "ring") == 0 && length == 5);
    CHECK_THAT(!*ncclGetLastError(NULL), "a call that succeeded left: %s", ncclGetLastError(NULL));
    CHECK_EQUAL(ncclParamGet(bind_key("NCCL_ALGO"), text, 4, &length), ncclInvalidArgument);
    CHECK_EQUAL(length, 0);
    CHECK_EQUAL(rondo_setting_text("NCCL_ALGO", text, 4), RONDO_ERROR_ARGUMENT);
    CHECK_CONTAINS(rondo_last_error(), "needs 5 bytes");
}

static void every_key_is_in_the_manual_and_the_dump(void) {
    setenv("NCCL_ALGO", "ring", 1);
    const struct capture capture = capture_begin(STDOUT_FILENO);
    ncclParamDumpAll();
    const char *dump = capture_end(capture);
    const char *manual = text_of_file("docs/reference/settings.md");
    const char *nccl_manual = text_of_file("docs/reference/nccl.md");
    const char **keys;
    int count;
    CHECK_SUCCESS(ncclParamGetAllParameterKeys(&keys, &count));
    CHECK_EQUAL(occurrences(dump, "\n"), count);
    CHECK_CONTAINS(dump, "\nNCCL_ALGO=ring\n");
    for (int i = 0; i < count; i++) {
        CHECK_CONTAINS(dump, keys[i]);
        CHECK_THAT(strstr(manual, keys[i]) || strstr(nccl_manual, keys[i]), "%s", keys[i]);
    }
    CHECK(!rondo_setting_name(count) && !rondo_setting_name(-1));
}

static void bad_arguments_are_refused(void) {
    ncclParamHandle_t handle;
    const char *text = "";
    int length = 1;
    CHECK_EQUAL(ncclParamBind(&handle, "NCCL_NO_SUCH"), ncclInvalidArgument);
    CHECK_EQUAL(ncclParamGetParameter("NCCL_DEBGU", &text, &length), ncclInvalidArgument);
    CHECK_CONTAINS(ncclGetLastError(NULL), "the nearest is NCCL_DEBUG");
    CHECK(!text && length == 0);
    CHECK_EQUAL(ncclParamGetParameter("", &text, &length), ncclInvalidArgument);
    CHECK_EQUAL(ncclParamBind(&handle, NULL), ncclInvalidArgument);
    CHECK_EQUAL(ncclParamGetStr(NULL, &text), ncclInvalidArgument);
    CHECK_EQUAL(ncclParamGetStr((ncclParamHandle_t)&length, &text), ncclInvalidArgument);
    CHECK_EQUAL(ncclParamGetI32(bind_key("NCCL_MAX_CTAS"), NULL), ncclInvalidArgument);
    CHECK_EQUAL(ncclParamGetAllParameterKeys(NULL, &length), ncclInvalidArgument);
    CHECK_EQUAL(rondo_setting_integer(NULL, &(int64_t){0}), RONDO_ERROR_ARGUMENT);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(values_come_from_the_environment_a_file_or_the_default),
        CASE(integers_are_given_where_they_fit),
        CASE(raw_values_need_room),
        CASE(every_key_is_in_the_manual_and_the_dump),
        CASE(bad_arguments_are_refused),
    };
    return RUN_CASES(cases, argc, argv);
}
