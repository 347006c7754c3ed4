// Small levels of a grid under a large batch. Shared memory serves scattered accesses several times faster than the
// caches do, and has none of L2's queues at popular addresses. A block holds GROUP features of one level (blockIdx.x)
// for a share of the batch (blockIdx.y), and a thread owns a row at a time.
//
// Generated: Settings, COLUMN (the grid's first), GROUP, CAPACITY (in entries), SCATTERS, Cotangent.
#include "generated.cuh"
#include "fields/encodings/grid/scatter.cuh"
#include "fields/encodings/table_gradients.cuh"

static_assert(!LEVELS_BY_ROW);

constexpr int GROUPS = Settings::FEATURES / GROUP, ALIGNMENT = smaller(Settings::ALIGNMENT, GROUP);

// An atomic takes one feature, so each is apart, and neighbouring entries are in different banks. A load takes several:
// then fewer lanes are served at a time, and fewer of those meet in a bank.
constexpr int TOGETHER = SCATTERS ? 1 : smaller<int>(GROUP, 16 / sizeof(Real));

struct Table {
    Vector<Real, TOGETHER> pieces[GROUP / TOGETHER][CAPACITY];

    DEVICE Real& at(int feature, int entry) { return pieces[feature / TOGETHER][entry][feature % TOGETHER]; }
};

struct Scatter {
    Cotangent g;
    FloatSums::Arguments gradient;
};

struct Arguments {
    EncodingArguments encoding;
    Choose<SCATTERS, Scatter, Features> work;
};

struct SharedLevel {
    const EncodingArguments& encoding;
    Table& table = shared_memory<Table>();
    const int l = blockIdx.x / GROUPS, first_feature = blockIdx.x % GROUPS * GROUP;
    const int column = COLUMN + l * Settings::FEATURES + first_feature;
    const Level level = Settings::level(l);
    const int rows = encoding.rows.get();
    const bool active = !encoding.max_level || l < *encoding.max_level;

    DEVICE int64 index(int entry) const { return level.offset + entry * Settings::FEATURES + first_feature; }

    // The level's weight multiplies the table or its sums, and so costs a row nothing. A thread takes the entries that
    // it moves in or out, so this needs no barrier of its own.
    DEVICE void fade_table() const {
        if (l < encoding.whole_levels()) return;
        const Real weight = encoding.level_weight(0, l);
        #pragma unroll 1
        for (int entry = threadIdx.x; entry < level.size; entry += THREADS) {
            #pragma unroll
            for (int f = 0; f < GROUP; ++f) table.at(f, entry) *= weight;
        }
    }

    // A loop that could end after any load would wait for each, and L2's latency would be most of the fill.
    DEVICE void fill_table() const {
        constexpr int IN_FLIGHT = smaller<int>(ceil_div(CAPACITY, THREADS), 128 / sizeof(Real) / GROUP);
        #pragma unroll 1
        for (uint32 first = threadIdx.x; first < level.size; first += IN_FLIGHT * THREADS) {
            Real values[IN_FLIGHT][GROUP];
            #pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i) {
                encoding.parameters.get<ALIGNMENT>(index(smaller(first + i * THREADS, level.size - 1)), values[i]);
            }
            #pragma unroll
            for (int i = 0; i < IN_FLIGHT * GROUP; ++i) {
                const uint32 entry = first + i / GROUP * THREADS;
                if (entry < level.size) table.at(i % GROUP, entry) = values[i / GROUP][i % GROUP];
            }
        }
    }

    DEVICE void run(const Features& features) const {
        fill_table();
        fade_table();
        sync_block();
        // Rows taken at once share the work of their addresses, a third of a row's own, and are in flight together.
        constexpr int AT_ONCE = larger(8 / (Settings::DIMS * PARTS), 1);
        const int share = ceil_div<int>(rows, gridDim.y * THREADS) * THREADS;
        int row = blockIdx.y * share + threadIdx.x;
        const int end = smaller<int>(rows, (blockIdx.y + 1) * share);
        for (; active && row + (AT_ONCE - 1) * THREADS < end; row += AT_ONCE * THREADS) {
            encode_rows<AT_ONCE>(features, row);
        }
        #pragma unroll 1
        for (; row < end; row += THREADS) encode_rows<1>(features, row);
    }

    // COUNT rows, THREADS apart. The recursion reads all their points before it writes anything.
    template <int COUNT>
    DEVICE void encode_rows(const Features& features, int64 row) const {
        const Point<Settings> x(encoding, row);
        if constexpr (COUNT > 1) encode_rows<COUNT - 1>(features, row + THREADS);
        Number values[GROUP] = {};
        if (active) gather(Cell<Settings>(x, level), values);
        put_all<COLUMN % 2 == 0 && GROUP % 2 == 0>(RowOf<Features>{features, row, true}, column, values);
    }

    DEVICE void gather(const Cell<Settings>& cell, Number (&values)[GROUP]) const {
        cell.for_each_corner([&](const auto& corner) {
            const Number weight = cell.weight(corner);
            #pragma unroll
            for (int first = 0; first < GROUP; first += TOGETHER) {
                const auto piece = load<Vector<Real, TOGETHER>>(&table.at(first, corner.entry));
                #pragma unroll
                for (int i = 0; i < TOGETHER; ++i) values[first + i] += weight * piece[i];
            }
        });
    }

    struct Inputs {
        Point<Settings> x;
        Number g[GROUP];
    };

    DEVICE Inputs fetch(const Cotangent& g, int row) const {
        Inputs inputs{Point<Settings>(encoding, row)};
        #pragma unroll
        for (int f = 0; f < GROUP; ++f) inputs.g[f] = g.get(row, column + f);
        return inputs;
    }

    DEVICE void add_row(const Inputs& inputs, int row) const {
        Cell<Settings> cell(inputs.x, level);
        cell.snap_if_stochastic(encoding, smaller(row, rows - 1), l);
        // Corners are not numbered by vertex here, since each instruction would then reach only half of the banks.
        const Runs<1> runs([&](int) { return starts_run(cell.origin); });
        const auto add = [&](int, const auto& corners, auto& shares) {
            runs.sum(shares);
            if (!runs.leads(0)) return;
            #pragma unroll
            for (int i = 0; i < count_of<decltype(corners)> * GROUP; ++i) {
                atomic_add(&table.at(i % GROUP, corners[i / GROUP].entry), shares[i / GROUP][i % GROUP]);
            }
        };
        for_shares<false>(cell, inputs.g, row < rows, add);
    }

    // Whole warps go on to the end, since they shuffle. Each row is fetched a round early.
    DEVICE void add_rows(const Cotangent& g) const {
        const int step = gridDim.y * THREADS;
        int row = blockIdx.y * THREADS + threadIdx.x;
        for (Inputs fetched = fetch(g, smaller(row, rows - 1)); row - lane_id() < rows; row += step) {
            const Inputs current = fetched;
            fetched = fetch(g, smaller(row + step, rows - 1));
            add_row(current, row);
        }
    }

    DEVICE void run(const Scatter& work) const {
        if (!active) return;
        for (int i = threadIdx.x; i < GROUP * level.size; i += THREADS) table.at(i % GROUP, i / GROUP) = 0;
        sync_block();
        add_rows(work.g);
        sync_block();
        fade_table();
        FloatSums target(work.gradient);
        add_table_to(target);
        target.finish();
    }

    DEVICE void add_table_to(FloatSums& target) const {
        for (int entry = threadIdx.x; entry < level.size; entry += THREADS) {
            Real sums[GROUP];
            bool touched = false;
            #pragma unroll
            for (int f = 0; f < GROUP; ++f) touched |= (sums[f] = table.at(f, entry)) != 0;
            if (touched) target.add<ALIGNMENT>(TOP, index(entry), sums);
        }
    }
};

KERNEL(shared_tables, Arguments, 1) {
    if (!args.encoding.rows.end_before(0)) SharedLevel{args.encoding}.run(args.work);
}
