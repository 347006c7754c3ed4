// Marks each brick that overlaps an occupied cell. A thread owns a brick. Users may write to the cells at any time, so
// every march starts with this.
#include "render/cascades.cuh"

struct Arguments { Cascades grid; };

KERNEL(bricks, Arguments, 1) {
    const Cascades& grid = args.grid;
    int rest = global_thread_id(), first[3], end[3];
    #pragma unroll
    for (int axis = 2; axis >= 0; --axis, rest /= BRICKS) {
        const int brick = rest % BRICKS, cells = grid.resolution[axis];
        first[axis] = brick * cells / BRICKS;
        end[axis] = ceil_div((brick + 1) * cells, BRICKS);
    }
    bool is_occupied = false;
    for (int x = first[0]; x < end[0]; ++x) {
        for (int y = first[1]; y < end[1]; ++y) {
            const int64 line = (rest * grid.resolution[0] + x) * grid.resolution[1] + y;
            const bool* row = grid.occupied + line * grid.resolution[2];
            #pragma unroll 4
            for (int z = first[2]; z < end[2]; ++z) is_occupied |= row[z];
        }
    }
    grid.occupied_bricks[global_thread_id()] = is_occupied;
}
