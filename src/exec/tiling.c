#include "exec/tiling.h"

#include "util/util.h"

enum {
    WIDEST_ELEMENT = 16 /* bytes */
};

struct tiling tiling_for(enum kind kind, size_t count, rondo_type type, int chunk_count,
                         size_t longest_tile) {
    const struct kind_info *info = &kind_table[kind];
    const size_t line_length = CACHE_LINE / type_table[type].bytes;
    struct tiling tiling = {.total_length = count, .chunk_length = count};
    if (info->input == EXTENT_COUNT_PER_RANK || info->output == EXTENT_COUNT_PER_RANK) {
        tiling.total_length = count * (size_t)chunk_count;
    } else if (chunk_count > 1) {
        tiling.chunk_length = round_up(divide_up(count, (size_t)chunk_count), line_length);
    }
    if (longest_tile > line_length) {
        longest_tile = round_down(longest_tile, line_length);
    } else if (!info->reduces) {
        /* Whole elements of every type that fits. */
        const size_t bytes = type_table[type].bytes;
        const size_t widest =
            longest_tile * bytes >= WIDEST_ELEMENT ? WIDEST_ELEMENT : WIDEST_ELEMENT / 2;
        longest_tile = round_down(longest_tile, max_size(widest / bytes, 1));
    }
    tiling.tile_length = min_size(tiling.chunk_length, longest_tile);
    tiling.tile_count = count ? divide_up(tiling.chunk_length, tiling.tile_length) : 1;
    return tiling;
}
