/* Reading what the code under test wrote. */
#pragma once

struct capture {
    int descriptor;
    int original;
};

/* Sends what is written to `descriptor` to an anonymous file. */
struct capture capture_begin(int descriptor);

/* Restores the descriptor. This text, like that of text_of_file, lasts until the case ends. */
const char *capture_end(struct capture capture);

const char *text_of_file(const char *path);

int occurrences(const char *text, const char *part);
