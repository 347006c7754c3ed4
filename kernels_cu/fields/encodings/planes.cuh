// K-Planes: at each level, the product of one bilinear look-up for each pair of inputs.
//
// Its Settings: BEGIN, DIMS, FEATURES, LEVELS, ALIGNMENT (of entries, in values) and level(l).
#pragma once
#include "fields/encodings/sample.cuh"

struct PlanesLevel {
    int64 offset;
    int side;  // The vertices along each side of a plane.
};

template <class Settings>
struct Planes {
    static constexpr int DIMS = Settings::DIMS, FEATURES = Settings::FEATURES, LEVELS = Settings::LEVELS;
    static constexpr int WIDTH = LEVELS * FEATURES;

    template <int COLUMN, class Sink>
    static DEVICE void encode(const Sample& sample, const Sink& sink) {
        const auto put_level = [&](int l, const auto& group_at) {
            for (int feature = 0; feature < FEATURES; feature += GROUP) {
                put_all<COLUMN % 2 == 0 && GROUP % 2 == 0>(sink, COLUMN + l * FEATURES + feature, group_at(feature).at);
            }
        };
        const auto look_up = [&](int l, auto fade) {
            const Cells cells(sample, l);
            put_level(l, [&](int feature) {
                const Group values = cells.product(feature);
                return Group::of([&](int f) { return values.at[f] * fade; });
            });
        };
        const auto put_zeros = [&](int l) { put_level(l, [](int) { return Group{}; }); };
        sample.for_levels<LEVELS, false>(sample.first_level, sample.level_step, look_up, put_zeros);
    }

    template <int COLUMN, class Cotangent, class InputGradient>
    static DEVICE void pull_input(const Sample& sample, const Cotangent& g, InputGradient& dx) {
        Number sums[DIMS] = {};
        sample.for_levels<LEVELS, false>(0, 1, [&](int l, auto fade) {
            const Cells cells(sample, l);
            cells.pull(g, COLUMN + l * FEATURES, fade, [&](const Corner& corner, const Group& d_plane) {
                const Number d_weight = cells.dot(d_plane, corner.index);
                sums[corner.first] += d_weight * corner.along_second * corner.first_slope;
                sums[corner.second] += d_weight * corner.along_first * corner.second_slope;
            });
        });
        #pragma unroll
        for (int d = 0; d < DIMS; ++d) dx.add(Settings::BEGIN + d, sums[d]);
    }

    template <int COLUMN, class Cotangent, class Target>
    static DEVICE void pull_parameters(const Sample& sample, const Cotangent& g, Target& target) {
        if (!sample.writes()) return;
        sample.for_levels<LEVELS, false>(sample.first_level, sample.level_step, [&](int l, auto fade) {
            Cells(sample, l).pull(g, COLUMN + l * FEATURES, fade, [&](const Corner& corner, const Group& d_plane) {
                add_shares(target, corner, d_plane);
            });
        });
    }

private:
    // A thread works on as many features at a time as one 16-byte load or atomic moves.
    static constexpr int GROUP = Settings::ALIGNMENT, PAIRS = DIMS * (DIMS - 1) / 2;
    static constexpr int UNROLL_PAIRS = unroll_up_to(15, PAIRS), UNROLL_CORNERS = unroll_up_to(20, 4);
    using Entry = typename Parameters<PARAMETER_PARTS>::Value[GROUP];

    struct Group {
        Number at[GROUP];

        template <class At>
        static DEVICE Group of(const At& at) {
            Group group;
            #pragma unroll (unroll_up_to(40, GROUP))
            for (int f = 0; f < GROUP; ++f) group.at[f] = at(f);
            return group;
        }

        DEVICE Group operator*(const Group& other) const { return of([&](int f) { return at[f] * other.at[f]; }); }
    };

    struct Corner {
        int first, second;  // The plane's inputs.
        int64 index;        // Of the group's first feature among the parameters.
        Number along_first, along_second;  // Its weight is their product.
        Real first_slope, second_slope;
    };

    // Where a point lies along one input. Outside [0, 1] it reads the border, and has no slope. A NaN stays one.
    struct Axis {
        int cell;
        Real slope;
        Number t;

        static DEVICE Axis at(const Number& x, int side) {
            const Real inside = x[0] < 0 ? 0 : x[0] > 1 ? 1 : x[0], cells = side - 1;
            Axis axis{smaller(floor_to_int(inside * cells), side - 2), inside == x[0] ? cells : 0};
            axis.t = x * axis.slope;
            axis.t[0] = fma(inside, cells, Real(-axis.cell));
            return axis;
        }

        DEVICE Number weight(int step) const { return step ? t : Real(1) - t; }
        DEVICE Real weight_slope(int step) const { return step ? slope : -slope; }
    };

    // A point's cell in each plane of one level.
    struct Cells {
        const Parameters<PARAMETER_PARTS>& parameters;
        PlanesLevel level;
        Axis axes[DIMS];

        DEVICE Cells(const Sample& sample, int l) : parameters(sample.arguments.parameters), level(Settings::level(l)) {
            #pragma unroll
            for (int d = 0; d < DIMS; ++d) axes[d] = Axis::at(sample.input(Settings::BEGIN + d), level.side);
        }

        // Pairs are in the order (0, 1), (0, 2) ... (1, 2) ...
        DEVICE Corner corner(int pair, int number, int feature) const {
            int first = 0, second = pair + 1;
            #pragma unroll
            for (int d = 1; d + 1 < DIMS; ++d) {
                if (second >= DIMS) first = d, second += d + 1 - DIMS;
            }
            const Axis &u = axes[first], &v = axes[second];
            const int i = number % 2, j = number / 2;
            const int64 entry = int64(pair * level.side + v.cell + j) * level.side + u.cell + i;
            const int64 index = level.offset + entry * FEATURES + feature;
            return {first, second, index, u.weight(i), v.weight(j), u.weight_slope(i), v.weight_slope(j)};
        }

        DEVICE Group interpolate(int pair, int feature) const {
            Group sum{};
            #pragma unroll (UNROLL_CORNERS)
            for (int number = 0; number < 4; ++number) {
                const Corner at = corner(pair, number, feature);
                const Number weight = at.along_first * at.along_second;
                Entry entry;
                parameters.get<GROUP>(at.index, entry);
                sum = Group::of([&](int f) { return sum.at[f] + weight * entry[f]; });
            }
            return sum;
        }

        DEVICE Group product(int feature) const {
            Group product = interpolate(0, feature);
            #pragma unroll (UNROLL_PAIRS)
            for (int pair = 1; pair < PAIRS; ++pair) product = product * interpolate(pair, feature);
            return product;
        }

        DEVICE Number dot(const Group& values, int64 index) const {
            Entry entry;
            parameters.get<GROUP>(index, entry);
            Number sum{};
            #pragma unroll (unroll_up_to(40, GROUP))
            for (int f = 0; f < GROUP; ++f) sum += values.at[f] * entry[f];
            return sum;
        }

        // Calls visit(corner, the gradient in its plane's values) for each group, plane and corner. That gradient is g
        // times the planes before and the planes after: dividing the whole product by one would fail where it is zero.
        template <class Cotangent, class Fade, class Visit>
        DEVICE void pull(const Cotangent& g, int column, Fade fade, const Visit& visit) const {
            for (int feature = 0; feature < FEATURES; feature += GROUP) {
                Group planes[PAIRS], before[PAIRS];
                before[0] = Group::of([&](int f) { return g(column + feature + f) * fade; });
                #pragma unroll (UNROLL_PAIRS)
                for (int pair = 0; pair < PAIRS; ++pair) {
                    planes[pair] = interpolate(pair, feature);
                    if (pair + 1 < PAIRS) before[pair + 1] = before[pair] * planes[pair];
                }
                Group after = planes[PAIRS - 1];
                #pragma unroll (UNROLL_PAIRS)
                for (int pair = PAIRS - 1; pair >= 0; --pair) {
                    const Group d_plane = pair == PAIRS - 1 ? before[pair] : before[pair] * after;
                    if (pair < PAIRS - 1) after = after * planes[pair];
                    #pragma unroll (UNROLL_CORNERS)
                    for (int number = 0; number < 4; ++number) visit(corner(pair, number, feature), d_plane);
                }
            }
        }
    };

    template <class Target>
    static DEVICE void add_shares(Target& target, const Corner& corner, const Group& d_plane) {
        const Number weight = corner.along_first * corner.along_second;
        const Group weighted = Group::of([&](int f) { return weight * d_plane.at[f]; });
        #pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            if (!has_part(WANTED_DPARAMS, part)) continue;
            Real shares[GROUP];
            #pragma unroll
            for (int f = 0; f < GROUP; ++f) shares[f] = weighted.at[f][part];
            target.template add<GROUP>(part, corner.index, shares);
        }
    }
};
