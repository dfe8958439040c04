#include "support/capture.h"

#include "support/harness.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

struct kept_text {
    struct kept_text *next;
    char bytes[];
};

static const char *text_of(int descriptor) {
    static struct kept_text *volatile kept;
    struct stat file;
    CHECK(fstat(descriptor, &file) == 0);
    struct kept_text *text = calloc(1, sizeof *text + (size_t)file.st_size + 1);
    CHECK(text);
    text->next = kept;
    kept = text;
    CHECK_EQUAL(pread(descriptor, text->bytes, (size_t)file.st_size, 0), file.st_size);
    return text->bytes;
}

struct capture capture_begin(int descriptor) {
    const struct capture capture = {descriptor, dup(descriptor)};
    const int file = memfd_create("capture", 0);
    CHECK(capture.original >= 0 && file >= 0 && fcntl(file, F_SETFL, O_APPEND) == 0);
    CHECK(dup2(file, descriptor) == descriptor);
    close(file);
    return capture;
}

const char *capture_end(struct capture capture) {
    const char *text = text_of(capture.descriptor);
    CHECK(dup2(capture.original, capture.descriptor) == capture.descriptor);
    close(capture.original);
    return text;
}

const char *text_of_file(const char *path) {
    const int file = open(path, O_RDONLY | O_CLOEXEC);
    CHECK_THAT(file >= 0, "cannot open %s", path);
    const char *text = text_of(file);
    close(file);
    return text;
}

int occurrences(const char *text, const char *part) {
    int count = 0;
    for (const char *found = strstr(text, part); found; found = strstr(found + 1, part)) {
        count++;
    }
    return count;
}
