/*
 * Four processes fit a line by data-parallel gradient descent. One is killed on the way, and the
 * others shrink the communicator, agree on where to resume, and finish. It needs no launcher.
 */
#include <rondo.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    WORKERS = 4,
    SAMPLES = 120,
    STEPS = 200,
    DOOMED_WORKER = 2,
    DOOMED_STEP = 10
};

#define LEARNING_RATE 0.25

struct model {
    int step; /* how many have been applied */
    double slope;
    double intercept;
};

struct team {
    rondo_comm *comm;
    int rank;
    int size;
};

static void check(rondo_status status) {
    if (status != RONDO_OK) {
        fprintf(stderr, "%s\n", rondo_last_error());
        exit(1);
    }
}

/* The samples lie on y = 3x - 2, and are dealt out among the ranks that there are now. */
static rondo_status train_one_step(const struct team *team, struct model *model) {
    double gradient[2] = {0, 0};
    for (int sample = team->rank; sample < SAMPLES; sample += team->size) {
        const double x = 2.0 * sample / SAMPLES - 1;
        const double error = model->slope * x + model->intercept - (3 * x - 2);
        gradient[0] += error * x / SAMPLES;
        gradient[1] += error / SAMPLES;
    }
    const rondo_status status =
        rondo_all_reduce(team->comm, gradient, gradient, 2, RONDO_FLOAT64, RONDO_SUM, NULL);
    if (status == RONDO_OK) {
        model->slope -= LEARNING_RATE * gradient[0];
        model->intercept -= LEARNING_RATE * gradient[1];
        model->step++;
    }
    return status;
}

static rondo_status drop_lost_ranks(struct team *team) {
    int lost[WORKERS];
    int count;
    check(rondo_comm_lost_ranks(team->comm, lost, &count));
    rondo_comm *smaller;
    const rondo_status status = rondo_comm_shrink(team->comm, lost, count, 0, &smaller, NULL);
    if (status != RONDO_OK) {
        return status;
    }
    check(rondo_comm_destroy(team->comm));
    team->comm = smaller;
    check(rondo_comm_rank(smaller, &team->rank));
    check(rondo_comm_size(smaller, &team->size));
    return RONDO_OK;
}

/* The failed all-reduce may have finished on some ranks. All take the model that is furthest on. */
static rondo_status agree_on_model(const struct team *team, struct model *model) {
    struct model models[WORKERS];
    const rondo_status status =
        rondo_all_gather(team->comm, model, models, sizeof *model, RONDO_UINT8, NULL);
    for (int rank = 0; status == RONDO_OK && rank < team->size; rank++) {
        if (models[rank].step > model->step) {
            *model = models[rank];
        }
    }
    return status;
}

static rondo_status recover(struct team *team, struct model *model) {
    rondo_status status = drop_lost_ranks(team);
    if (status == RONDO_OK) {
        status = agree_on_model(team, model);
    }
    if (status == RONDO_OK && team->rank == 0) {
        printf("%d ranks resume from step %d\n", team->size, model->step);
    }
    return status;
}

static void work(const rondo_unique_id *id, int worker) {
    struct team team = {.rank = worker, .size = WORKERS};
    check(rondo_comm_create(&team.comm, id, worker, WORKERS, RONDO_DEVICE_HOST, NULL));
    struct model model = {0};
    while (model.step < STEPS) {
        if (worker == DOOMED_WORKER && model.step == DOOMED_STEP) {
            raise(SIGKILL);
        }
        rondo_status status = train_one_step(&team, &model);
        while (status == RONDO_ERROR_PEER) {
            status = recover(&team, &model);
        }
        check(status);
    }
    if (team.rank == 0) {
        printf("after %d steps: slope %.4f, intercept %.4f\n", model.step, model.slope,
               model.intercept);
    }
    check(rondo_comm_destroy(team.comm));
}

int main(void) {
    rondo_unique_id id;
    check(rondo_unique_id_create(&id));
    for (int worker = 0; worker < WORKERS; worker++) {
        const pid_t pid = fork();
        if (pid < 0) {
            perror("fork");
            return 1;
        }
        if (pid == 0) {
            work(&id, worker);
            return 0;
        }
    }
    int finished = 0;
    for (int status; wait(&status) > 0;) {
        finished += status == 0;
    }
    printf("%d of %d workers finished\n", finished, WORKERS);
    return finished == WORKERS - 1 ? 0 : 1;
}
