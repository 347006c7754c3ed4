// Where rays enter and leave boxes. A thread owns one ray and one box.
#include "render/packed/box.cuh"

struct Arguments {
    const Vector3 *origins, *directions;
    const Box* boxes;
    int64 rays, n_boxes;
    double near, far, least_exit, missed;
    float *entries, *exits;
    bool* hits;
};

KERNEL(intersect, Arguments, 1) {
    const int64 pair = global_thread_id(), ray = pair / args.n_boxes;
    if (ray >= args.rays) return;
    float entry, exit;
    const Line line(args.origins[ray], args.directions[ray]);
    const bool hits = args.boxes[pair % args.n_boxes].cut(line, entry, exit) && exit > float(args.least_exit);
    args.entries[pair] = hits ? fmaxf(entry, args.near) : float(args.missed);
    args.exits[pair] = hits ? fminf(exit, args.far) : float(args.missed);
    args.hits[pair] = hits;
}
