/* With --turns, benchmarks in several processes take turns: each sleeps while another is timed. */
#ifndef RONDO_BENCH_TURNS_H
#define RONDO_BENCH_TURNS_H

/* Connects to the Unix socket of the program that gives the turns. */
int turns_join(const char *path);

/* Ends this worker's turn with a byte, and waits for the byte that begins its next. */
void turns_await(int socket);

#endif
