// Which rows each ray has. In the kernels that use this, a warp owns a ray.
#pragma once
#include "common.cuh"

struct Span { int64 start, count; };

struct Spans {
    const Span* table;  // If it is null, every ray has `width` rows.
    int64 width, rows;

    // Whatever the table holds, a ray stays among the rows.
    DEVICE Span of(int64 ray) const {
        if (!table) return {ray * width, width};
        const int64 start = smaller(larger(table[ray].start, 0LL), rows);
        return {start, smaller(larger(table[ray].count, 0LL), rows - start)};
    }
};

DEVICE int64 ray_of_warp() { return global_thread_id() / WARP_SIZE; }

// Two neighbouring rows of a span. Beyond its values, they are its first row twice, or its last two.
struct Bracket {
    int64 below, above;

    DEVICE Bracket(const float* sorted, const Span& span, float value) : above(span.start) {
        for (int64 end = span.start + span.count - 1; above < end;) {
            const int64 middle = (above + end) / 2;
            if (sorted[middle] > value) end = middle;
            else above = middle + 1;
        }
        below = larger(above - 1, span.start);
    }
};
