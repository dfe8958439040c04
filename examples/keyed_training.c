/*
 * Four threads train replicas of a small network. Each layer submits its gradients by name as the
 * backward pass reaches it, in an order of the replica's own choosing, and the pass goes on while
 * they are averaged. Three runs with different orders end with the same weights.
 */
#include <pthread.h>
#include <rondo.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    REPLICAS = 4,
    TOWERS = 3, /* the model sums their outputs, so their backward passes may run in any order */
    DEPTH = 2,
    WIDTH = 8,
    BATCH = 8, /* on each replica */
    STEPS = 60,
    RUNS = 3
};

#define LEARNING_RATE 0.1F

struct layer {
    char name[32];
    float weights[WIDTH][WIDTH];
    float gradients[WIDTH][WIDTH];
    float inputs[BATCH][WIDTH];
    rondo_request *request;
};

struct replica {
    int index;
    uint32_t order_seed;
    rondo_keyed *keyed;
    struct layer towers[TOWERS][DEPTH];
    float first_loss;
    float last_loss;
};

static void check(rondo_status status) {
    if (status != RONDO_OK) {
        fprintf(stderr, "%s\n", rondo_last_error());
        exit(1);
    }
}

/* From -1 to 1. */
static float random_number(uint32_t *seed) {
    *seed = *seed * 1664525 + 1013904223;
    return (float)(*seed >> 8) / (1 << 23) - 1;
}

static void initialise(struct replica *replica) {
    uint32_t seed = 1;
    for (int tower = 0; tower < TOWERS; tower++) {
        for (int depth = 0; depth < DEPTH; depth++) {
            struct layer *layer = &replica->towers[tower][depth];
            snprintf(layer->name, sizeof layer->name, "tower%d/layer%d", tower, depth);
            for (int i = 0; i < WIDTH * WIDTH; i++) {
                layer->weights[i / WIDTH][i % WIDTH] = 0.4F * random_number(&seed);
            }
        }
    }
}

/* The slope of a leaky rectifier, which comes before every layer but a tower's first. */
static float slope(float value, int depth) {
    return depth > 0 && value < 0 ? 0.5F : 1;
}

/* These two work in place, on a batch of values or of their errors. */
static void forward(struct layer *layer, int depth, float values[BATCH][WIDTH]) {
    for (int sample = 0; sample < BATCH; sample++) {
        float *inputs = layer->inputs[sample];
        for (int in = 0; in < WIDTH; in++) {
            inputs[in] = values[sample][in] * slope(values[sample][in], depth);
        }
        for (int out = 0; out < WIDTH; out++) {
            values[sample][out] = 0;
            for (int in = 0; in < WIDTH; in++) {
                values[sample][out] += layer->weights[out][in] * inputs[in];
            }
        }
    }
}

static void backward(struct layer *layer, int depth, float errors[BATCH][WIDTH]) {
    memset(layer->gradients, 0, sizeof layer->gradients);
    for (int sample = 0; sample < BATCH; sample++) {
        const float *inputs = layer->inputs[sample];
        float earlier[WIDTH] = {0};
        for (int out = 0; out < WIDTH; out++) {
            for (int in = 0; in < WIDTH; in++) {
                layer->gradients[out][in] += errors[sample][out] * inputs[in] / BATCH;
                earlier[in] +=
                    errors[sample][out] * layer->weights[out][in] * slope(inputs[in], depth);
            }
        }
        memcpy(errors[sample], earlier, sizeof earlier);
    }
}

/* The task is to reverse a vector. Gives the mean squared error. */
static float find_errors(struct replica *replica, uint32_t *seed, float errors[BATCH][WIDTH]) {
    float samples[BATCH][WIDTH];
    for (int i = 0; i < BATCH * WIDTH; i++) {
        samples[i / WIDTH][i % WIDTH] = random_number(seed);
        errors[i / WIDTH][WIDTH - 1 - i % WIDTH] = -samples[i / WIDTH][i % WIDTH];
    }
    for (int tower = 0; tower < TOWERS; tower++) {
        float values[BATCH][WIDTH];
        memcpy(values, samples, sizeof values);
        for (int depth = 0; depth < DEPTH; depth++) {
            forward(&replica->towers[tower][depth], depth, values);
        }
        for (int i = 0; i < BATCH * WIDTH; i++) {
            errors[i / WIDTH][i % WIDTH] += values[i / WIDTH][i % WIDTH];
        }
    }
    float loss = 0;
    for (int i = 0; i < BATCH * WIDTH; i++) {
        loss += errors[i / WIDTH][i % WIDTH] * errors[i / WIDTH][i % WIDTH] / (BATCH * WIDTH);
    }
    return loss;
}

static void submit_gradients(struct replica *replica, float output_errors[BATCH][WIDTH]) {
    const int first = (int)((random_number(&replica->order_seed) + 1) * TOWERS);
    for (int i = 0; i < TOWERS; i++) {
        float errors[BATCH][WIDTH];
        memcpy(errors, output_errors, sizeof errors);
        for (int depth = DEPTH - 1; depth >= 0; depth--) {
            struct layer *layer = &replica->towers[(first + i) % TOWERS][depth];
            backward(layer, depth, errors);
            rondo_key key = RONDO_KEY_INIT(layer->name);
            key.priority = -depth; /* the next forward pass needs the first layers first */
            check(rondo_keyed_all_reduce(replica->keyed, &key, layer->gradients, layer->gradients,
                                         WIDTH * WIDTH, RONDO_FLOAT32, RONDO_AVG, NULL,
                                         &layer->request));
        }
    }
}

static void apply_gradients(struct layer *layer) {
    check(rondo_request_wait(layer->request, RONDO_NO_TIMEOUT, 0));
    rondo_request_free(layer->request);
    for (int i = 0; i < WIDTH * WIDTH; i++) {
        layer->weights[i / WIDTH][i % WIDTH] -=
            LEARNING_RATE * layer->gradients[i / WIDTH][i % WIDTH];
    }
}

static void *train(void *argument) {
    struct replica *replica = argument;
    check(rondo_replica_open(&replica->keyed, "trainer", replica->index, REPLICAS, NULL));
    initialise(replica);
    uint32_t data_seed = 100 + (uint32_t)replica->index;
    for (int step = 0; step < STEPS; step++) {
        float errors[BATCH][WIDTH];
        replica->last_loss = find_errors(replica, &data_seed, errors);
        replica->first_loss = step == 0 ? replica->last_loss : replica->first_loss;
        submit_gradients(replica, errors);
        for (int i = 0; i < TOWERS * DEPTH; i++) {
            apply_gradients(&replica->towers[i % TOWERS][i / TOWERS]);
        }
    }
    check(rondo_replica_close(replica->keyed));
    return NULL;
}

static int has_same_bits(const struct replica *a, const struct replica *b) {
    for (int i = 0; i < TOWERS * DEPTH; i++) {
        const void *left = a->towers[i % TOWERS][i / TOWERS].weights;
        const void *right = b->towers[i % TOWERS][i / TOWERS].weights;
        if (memcmp(left, right, sizeof a->towers[0][0].weights) != 0) {
            return 0;
        }
    }
    return 1;
}

int main(void) {
    static struct replica runs[RUNS][REPLICAS];
    for (int run = 0; run < RUNS; run++) {
        pthread_t threads[REPLICAS];
        for (int index = 0; index < REPLICAS; index++) {
            runs[run][index].index = index;
            runs[run][index].order_seed = (uint32_t)(run * REPLICAS + index) * 7919;
            if (pthread_create(&threads[index], NULL, train, &runs[run][index]) != 0) {
                fputs("cannot start a thread\n", stderr);
                exit(1);
            }
        }
        for (int index = 0; index < REPLICAS; index++) {
            pthread_join(threads[index], NULL);
            if (!has_same_bits(&runs[run][index], &runs[0][0])) {
                fprintf(stderr, "replica %d of run %d has other weights\n", index, run);
                exit(1);
            }
        }
        printf("run %d, after %d steps: loss %.6f, from %.6f\n", run, STEPS,
               (double)runs[run][0].last_loss, (double)runs[run][0].first_loss);
    }
    printf("all %d runs gave the same weights, bit for bit\n", RUNS);
    return 0;
}
