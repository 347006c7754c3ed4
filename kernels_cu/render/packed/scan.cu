// Running sums and products along rays, and their backward pass. Consecutive rows with the same index are a ray.
//
// A warp owns the rays that start in its 32 rows, and follows the last of them to its end. So it needs no table of the
// rays, and every row is written once, whatever the indices hold.
//
// Generated: KIND, and the parts that each number of `Arguments` has, under its name in capitals.
#include "generated.cuh"
#include "render/along_ray.cuh"

constexpr bool IS_SUM = KIND == 0, IS_PRODUCT = KIND == 1, IS_LIGHT = KIND >= 2;

struct Arguments {
    Numbers<X> x;
    Numbers<G_BEFORE> g_before;
    Numbers<G_OWN> g_own;
    Numbers<G_ALPHA> g_alpha;
    Numbers<BEFORE> before;  // The running value that reaches a sample.
    Numbers<OWN> own;        // That value with the sample's own term or factor. For light, it is the weight.
    Numbers<ALPHA> alpha;
    Numbers<DX> dx;
    Numbers<DX && !IS_SUM ? ALL_PARTS : 0> scratch;  // Keeps `before` for the backward pass.
    const int64* ray_indices;
    int64 width;  // If it is not 0, every ray has this many rows, and there are no indices.
    int64 rows;

    DEVICE bool starts_ray(int64 row) const {
        if (row == 0 || row >= rows) return true;
        return width ? row % width == 0 : ray_indices[row] != ray_indices[row - 1];
    }
};

// As `Recurrence`, over a whole warp. It starts again from `first` on each ray, and nothing crosses between rays.
template <bool BACKWARD>
struct Restarting {
    const Number first;
    Number carried = first;

    static DEVICE int mirrored(int lane) { return BACKWARD ? WARP_SIZE - 1 - lane : lane; }

    static DEVICE Number at(const Number& value, int place) {
        return Number::from_parts([&](int i) { return shuffle(value[i], mirrored(larger(place, 0))); });
    }

    DEVICE Number advance(bool restarts, Number factor, Number term) {
        const int place = mirrored(lane_id());
        // The top bit is this lane's, and the bits below it are those of the samples before.
        const uint32 starts = ballot(shuffle(int(restarts), place)) << (WARP_SIZE - 1 - place);
        #pragma unroll
        for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
            const bool combines = place >= distance && !(starts >> (WARP_SIZE - distance));
            if (BACKWARD || IS_SUM) term = select(combines, term + factor * at(term, place - distance), term);
            if (!IS_SUM) factor = select(combines, factor * at(factor, place - distance), factor);
        }
        const Number after = term + factor * select(starts != 0, first, carried);
        const Number before = select(restarts, first, select(place == 0, carried, at(after, place - 1)));
        carried = at(after, WARP_SIZE - 1);
        return before;
    }
};

// A sample multiplies the running value by `passed`, and its own result by `alpha`.
DEVICE Absorption factors(const Number& x) {
    if (IS_LIGHT) return Absorption::of(x, 1);
    const Number factor = IS_PRODUCT ? x : Number::constant(1);
    return {factor, factor};
}

KERNEL(scan, Arguments, 1) {
    const int64 base = global_thread_id() - lane_id();
    const uint32 starts = ballot(args.starts_ray(base + lane_id()));
    const int64 begin = base + count_trailing_zeros(starts);
    if (!starts || begin >= args.rows) return;
    int64 last = base + WARP_SIZE;  // The tile in which the next warp's rays start.
    uint32 later;
    while (!(later = ballot(args.starts_ray(last + lane_id())))) last += WARP_SIZE;
    const int64 end = smaller(last + count_trailing_zeros(later), args.rows);
    last = (end - 1) / WARP_SIZE * WARP_SIZE;

    Restarting<false> running{Number::constant(IS_SUM ? 0 : 1)};
    for (int64 tile = base; tile <= last; tile += WARP_SIZE) {
        const int64 row = tile + lane_id();
        const bool has_row = begin <= row && row < end;
        const Number x = has_row ? args.x.get(row) : Number{};
        const Absorption sample = factors(x);
        const Number before = running.advance(args.starts_ray(row), sample.passed, IS_SUM ? x : Number{});
        if (!has_row) continue;
        args.scratch.put(row, before);
        args.before.put(row, before);
        args.own.put(row, IS_SUM ? before + x : before * sample.alpha);
        args.alpha.put(row, sample.alpha);
    }

    Restarting<true> behind{};  // The gradient in the running value that leaves a sample.
    for (int64 tile = last; DX && tile >= base; tile -= WARP_SIZE) {
        const int64 row = tile + lane_id();
        const bool has_row = begin <= row && row < end;
        const Absorption sample = factors(has_row ? args.x.get(row) : Number{});
        const Number g_own = has_row ? args.g_own.get(row) : Number{};
        const Number g_before = has_row ? args.g_before.get(row) : Number{};
        const Number g = behind.advance(args.starts_ray(row + 1), sample.passed, g_before + g_own * sample.alpha);
        if (!has_row) continue;
        const Number before = args.scratch.get(row), dalpha = before * (g_own - g) + args.g_alpha.get(row);
        if (IS_LIGHT) args.dx.put(row, FROM_DENSITY ? dalpha * sample.passed : dalpha);
        else args.dx.put(row, IS_SUM ? g_own + g : before * (g_own + g));
    }
}
