/* Only a job's own ranks get in, also when the user has set no secret. */
#include "support/expect.h"
#include "support/namespaces.h"

#include <glob.h>
#include <grp.h>
#include <netinet/in.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

enum {
    HOST = RONDO_DEVICE_HOST,
    ALICE = 60001,
    BOB = 60002
};

static const rondo_comm_config nonblocking = {.size = sizeof nonblocking, .nonblocking = 1};

/* ---- Launched processes ---- */

struct launched {
    const char *rank;
    int job;            /* what it adds to a sum */
    uid_t uid;          /* 0 stays as it is */
    const char *home;   /* NULL for none */
    const char *master; /* NULL for host 0 */
    int delay;          /* in milliseconds */
    const char *error;  /* that it must get, or NULL */
};

/* Homes are in a /tmp of the case's own, which goes with it. */
static void prepare(const char *hosts, const char *ranks_on_each) {
    hosts_make(hosts);
    if (unshare(CLONE_NEWNS) != 0 || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0 ||
        mount("none", "/tmp", "tmpfs", 0, NULL) != 0) {
        test_skip("it may not mount a file system");
    }
    CHECK(mkdir("/tmp/one", 0755) == 0 && mkdir("/tmp/other", 0755) == 0);
    unsetenv("RONDO_SECRET");
    setenv("WORLD_SIZE", "2", 1);
    setenv("LOCAL_WORLD_SIZE", ranks_on_each, 1);
    setenv("MASTER_PORT", "29500", 1);
    setenv("TORCHELASTIC_RUN_ID", "none", 1);
}

static void give_homes_to_two_users(void) {
    if (chown("/tmp/one", ALICE, ALICE) != 0 || chown("/tmp/other", BOB, BOB) != 0) {
        test_skip("it needs to be root");
    }
}

static void become(uid_t uid) {
    CHECK(setgroups(0, NULL) == 0 && setgid(uid) == 0 && setuid(uid) == 0);
    prctl(PR_SET_DUMPABLE, 1); /* for the leak sanitizer */
}

static void take_part(struct rank *rank) {
    const struct launched *own = (const struct launched *)rank->argument + rank->rank;
    if (own->uid) {
        become(own->uid);
    }
    setenv("RANK", own->rank, 1);
    setenv("MASTER_ADDR", own->master ? own->master : "10.77.0.1", 1);
    setenv("HOME", own->home ? own->home : "", 1);
    rank_barrier(rank);
    sleep_milliseconds(own->delay);
    const rondo_status status = rondo_comm_create_from_environment(&rank->comm, HOST, NULL);
    if (own->error) {
        CHECK(status != RONDO_OK);
        CHECK_CONTAINS(rondo_last_error(), own->error);
        CHECK_CONTAINS(rondo_last_error(), "RONDO_SECRET");
        rank_barrier(rank);
        return;
    }
    CHECK_OK(status);
    int size;
    CHECK_OK(rondo_comm_size(rank->comm, &size));
    int32_t sum = own->job;
    CHECK_OK(rondo_all_reduce(rank->comm, &sum, &sum, 1, RONDO_INT32, RONDO_SUM, NULL));
    CHECK_EQUAL(sum, size * own->job);
    rank_barrier(rank);
}

static void launch(const char *hosts, const struct launched *processes) {
    run_job(&(struct job){.size = (int)strlen(hosts),
                          .hosts = hosts,
                          .enter_host = hosts_enter,
                          .without_comm = true,
                          .body = take_part,
                          .argument = processes});
}

static size_t count_files(const char *pattern) {
    glob_t found;
    const size_t count = glob(pattern, 0, NULL, &found) == 0 ? found.gl_pathc : 0;
    globfree(&found);
    return count;
}

/* ---- Two jobs with equal variables. One rank of each comes early. ---- */

static void two_users_on_one_host_stay_apart(void) {
    prepare("0", "2");
    give_homes_to_two_users();
    const struct launched processes[] = {{"0", 1, ALICE, .home = "/tmp/one"},
                                         {"1", 1, ALICE, .home = "/tmp/one", .delay = 300},
                                         {"0", 10, BOB, .home = "/tmp/other", .delay = 300},
                                         {"1", 10, BOB, .home = "/tmp/other"}};
    launch("0000", processes);
    CHECK_EQUAL(count_files("/tmp/*/.rondo*"), 0);
    unsetenv("LOCAL_WORLD_SIZE");
    launch("0000", processes);
}

static void two_users_on_two_hosts_stay_apart(void) {
    prepare("01", "1");
    give_homes_to_two_users();
    launch("0101", (const struct launched[]){{"0", 1, ALICE, .home = "/tmp/one"},
                                             {"1", 1, ALICE, .home = "/tmp/one", .delay = 600},
                                             {"0", 10, BOB, .home = "/tmp/other", .delay = 300},
                                             {"1", 10, BOB, .home = "/tmp/other"}});
}

static void jobs_that_differ_only_in_their_master_stay_apart(void) {
    prepare("012", "1");
    launch("0212", (const struct launched[]){
                       {"0", 1, .home = "/tmp/one", .delay = 300},
                       {"1", 1, .home = "/tmp/one"},
                       {"0", 10, .home = "/tmp/one", .master = "10.77.0.2", .delay = 300},
                       {"1", 10, .home = "/tmp/one", .master = "10.77.0.2"}});
}

static void a_secret_is_proof_enough_between_users(void) {
    prepare("01", "2");
    give_homes_to_two_users();
    setenv("RONDO_SECRET", "open sesame", 1);
    const struct launched processes[] = {{"0", 1, .uid = ALICE}, {"1", 1, .uid = BOB}};
    launch("00", processes);
    setenv("LOCAL_WORLD_SIZE", "1", 1);
    launch("01", processes);
}

/* ---- The key ---- */

static void many_ranks_make_one_private_key(void) {
    prepare("01", "4");
    setenv("WORLD_SIZE", "8", 1);
    umask(0);
    static const char *const ranks[] = {"0", "1", "2", "3", "4", "5", "6", "7"};
    struct launched processes[LENGTH(ranks)];
    for (size_t i = 0; i < LENGTH(ranks); i++) {
        processes[i] = (struct launched){ranks[i], 1, .home = "/tmp/one"};
    }
    launch("00001111", processes);
    struct stat facts;
    CHECK(stat("/tmp/one/.rondo_key", &facts) == 0);
    CHECK_EQUAL(facts.st_mode & 0777, 0600);
    CHECK_EQUAL(count_files("/tmp/one/.rondo*"), 1);
}

static void hosts_that_share_no_home_both_say_so(void) {
    prepare("01", "1");
    launch("01", (const struct launched[]){{"0", .home = "/tmp/one", .error = "different keys"},
                                           {"1", .home = "/tmp/other", .error = "different keys"}});
    setenv("RONDO_INIT_TIMEOUT", "4", 1);
    launch("01", (const struct launched[]){{"0", .home = "/tmp/one", .error = "different keys"},
                                           {"1", .error = "HOME does not name a folder"}});
}

static void a_caller_with_another_key_does_not_end_the_job(void) {
    prepare("012", "1");
    setenv("RONDO_INIT_TIMEOUT", "8", 1);
    launch("012",
           (const struct launched[]){{"0", 1, .home = "/tmp/one"},
                                     {"1", 1, .home = "/tmp/one", .delay = 1500},
                                     {"1", .home = "/tmp/other", .error = "different keys"}});
}

static void refuse_key(const char *command, const char *error) {
    hosts_run(SWITCH,
              "cd /tmp/one; rm -f .rondo_key; printf '%%032d\\n' 0 >.rondo_key; "
              "chmod 600 .rondo_key; %s",
              command);
    launch("0", &(const struct launched){"0", .home = "/tmp/one", .error = error});
}

static void a_key_that_others_may_know_is_refused(void) {
    prepare("0", "1");
    setenv("RONDO_INIT_TIMEOUT", "1", 1);
    refuse_key("chmod 640 .rondo_key", "other users have access to /tmp/one/.rondo_key");
    refuse_key("mv .rondo_key known; ln -s known .rondo_key", "is a symbolic link");
    refuse_key(": >.rondo_key", "does not hold a key");
    give_homes_to_two_users();
    refuse_key("chown 60001 .rondo_key", ".rondo_key belongs to uid 60001");
    refuse_key("rm .rondo_key", "the home /tmp/one belongs to uid 60001");
}

/* The launcher does not say that they are on one host. */
static void one_host_needs_no_home(void) {
    prepare("0", "");
    launch("00", (const struct launched[]){{"0", 1, .delay = 100}, {"1", 1, .delay = 0}});
}

/* ---- The root's port ---- */

static void the_port_after_the_masters_may_be_taken(void) {
    prepare("01", "1");
    hosts_enter('0');
    const struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(29501)};
    const int silent = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(silent >= 0);
    CHECK(bind(silent, (const struct sockaddr *)&address, sizeof address) == 0);
    CHECK(listen(silent, 8) == 0);
    hosts_enter(SWITCH);
    launch("01",
           (const struct launched[]){{"0", 1, .home = "/tmp/one"}, {"1", 1, .home = "/tmp/one"}});
    close(silent);
}

static void give_callers_ports(const char *range) {
    hosts_run('0', "echo %s > /proc/sys/net/ipv4/ip_local_port_range", range);
}

static void come_after_the_first_calls(struct rank *rank) {
    if (rank->rank == 0) {
        sleep_milliseconds(500);
        give_callers_ports("40000 50000");
    }
    setenv("RANK", rank->rank == 0 ? "0" : "1", 1);
    CHECK_OK(rondo_comm_create_from_environment(&rank->comm, HOST, NULL));
    check_usable(rank->comm);
}

/* While nothing listens there, a call from the root's own port connects to itself. */
static void an_early_caller_does_not_take_the_roots_port(void) {
    prepare("0", "2");
    setenv("RONDO_ROOT", "10.77.0.1:6000", 1);
    setenv("RONDO_SECRET", "open sesame", 1);
    setenv("RONDO_INIT_TIMEOUT", "10", 1);
    give_callers_ports("6000 6000");
    run_job(&(struct job){.size = 2,
                          .hosts = "00",
                          .enter_host = hosts_enter,
                          .without_comm = true,
                          .body = come_after_the_first_calls});
}

/* ---- A stranger at the Unix socket, whose name anyone can list ---- */

/* Has a lone rank open the socket, and then give up. */
static socklen_t learn_name(struct sockaddr_un *name) {
    rondo_comm *comm;
    rondo_comm_create_from_environment(&comm, HOST, &nonblocking);
    socklen_t length = 0;
    for (int descriptor = 3; length == 0; descriptor = descriptor % 255 + 1) {
        int listens = 0;
        socklen_t bytes = sizeof listens;
        getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens, &bytes);
        bytes = sizeof *name;
        if (listens && getsockname(descriptor, (struct sockaddr *)name, &bytes) == 0 &&
            name->sun_family == AF_UNIX) {
            length = bytes;
        }
    }
    CHECK_OK(rondo_comm_abort(comm));
    return length;
}

static void meet_a_stranger(struct rank *rank) {
    const uid_t *strangers_uid = rank->argument;
    setenv("RANK", "0", 1);
    struct sockaddr_un name = {0};
    const socklen_t length = learn_name(&name);
    const int stranger = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    CHECK(stranger >= 0);
    CHECK_EVENTUALLY(bind(stranger, (struct sockaddr *)&name, length) == 0);
    CHECK(seteuid(*strangers_uid) == 0 && listen(stranger, 1) == 0 && seteuid(0) == 0);

    rondo_comm *comm;
    rondo_comm_create_from_environment(&comm, HOST, &nonblocking);
    const int caller = accept(stranger, NULL, NULL);
    CHECK(caller >= 0);
    char heard[256];
    const ssize_t bytes = recv(caller, heard, sizeof heard, 0);
    if (*strangers_uid != 0) {
        CHECK_EQUAL(bytes, 0);
    } else {
        CHECK(bytes > 0 && send(caller, heard, (size_t)bytes, 0) == bytes);
        CHECK_EQUAL(recv(caller, heard, sizeof heard, 0), 0);
    }
    CHECK_EVENTUALLY(rondo_comm_error(comm) != RONDO_IN_PROGRESS);
    CHECK_FAILS(rondo_comm_error(comm), RONDO_ERROR_SYSTEM, "a process that is not of this job");
    CHECK_OK(rondo_comm_abort(comm));
    close(caller);
    close(stranger);
}

static void run_with_stranger(uid_t uid) {
    run_job(&(struct job){.size = 1,
                          .hosts = "0",
                          .enter_host = hosts_enter,
                          .without_comm = true,
                          .body = meet_a_stranger,
                          .argument = &uid});
}

static void a_rank_does_not_trust_whoever_holds_the_name(void) {
    prepare("0", "2");
    setenv("RONDO_SECRET", "open sesame", 1);
    run_with_stranger(0);
    give_homes_to_two_users();
    unsetenv("RONDO_SECRET");
    run_with_stranger(BOB);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE_ON_CLOCK(two_users_on_one_host_stay_apart),
        CASE_ON_CLOCK(two_users_on_two_hosts_stay_apart),
        CASE_ON_CLOCK(jobs_that_differ_only_in_their_master_stay_apart),
        CASE(a_secret_is_proof_enough_between_users),
        CASE(many_ranks_make_one_private_key),
        CASE_ON_CLOCK(hosts_that_share_no_home_both_say_so),
        CASE_ON_CLOCK(a_caller_with_another_key_does_not_end_the_job),
        CASE_ON_CLOCK(a_key_that_others_may_know_is_refused),
        CASE_ON_CLOCK(one_host_needs_no_home),
        CASE(the_port_after_the_masters_may_be_taken),
        CASE_ON_CLOCK(an_early_caller_does_not_take_the_roots_port),
        CASE(a_rank_does_not_trust_whoever_holds_the_name),
    };
    return RUN_CASES(cases, argc, argv);
}
