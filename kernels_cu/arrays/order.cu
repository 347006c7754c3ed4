// Stable sorting and searching along contiguous rows. A NaN comes after every number, as in NumPy.
//
// Each thread finds the place of one element by itself, so no thread waits for another, and any length works. A sort
// first ranks short runs by counting, and then doubles their length with each further launch.
//
// Generated: Key, DESCENDING, FIRST_RUN.
#include "arrays/functions.cuh"
#include "generated.cuh"

DEVICE bool precedes(Key first, Key second) {
    const auto a = convert<Value<Key>>(DESCENDING ? second : first), b = convert<Value<Key>>(DESCENDING ? first : second);
    return a < b || (b != b && a == a);
}

// How many of the sorted keys go before `key`. With `after_ties`, those that equal it do too.
DEVICE int64 count_before(const Key* sorted, int64 length, Key key, bool after_ties) {
    int64 low = 0, high = length;
    while (low < high) {
        const int64 middle = (low + high) / 2;
        if (after_ties ? !precedes(key, sorted[middle]) : precedes(sorted[middle], key)) low = middle + 1;
        else high = middle;
    }
    return low;
}

struct Sorting {
    const Key* keys;
    const int64* origins;  // Each key's first column. Null in the first launch.
    Key* new_keys;
    int64* new_origins;
    int64 count, length;
    int64 run;  // The length of the runs that are sorted already.
};

DEVICE int64 place_in_first_run(const Key* row, int64 length, int64 column) {
    const int64 begin = column / FIRST_RUN * FIRST_RUN;
    int64 place = begin;
    for (int64 other = begin; other < smaller(begin + FIRST_RUN, length); ++other) {
        place += other < column ? !precedes(row[column], row[other]) : precedes(row[other], row[column]);
    }
    return place;
}

// `run` is a power of two, so one bit of the column tells the two runs of a pair apart.
DEVICE int64 place_in_merged_runs(const Key* row, int64 length, int64 column, int64 run) {
    const int64 other = (column & -run) ^ run, other_length = larger<int64>(smaller(run, length - other), 0);
    return (column & ~run) + count_before(row + other, other_length, row[column], column & run);
}

KERNEL(sort, Sorting, 1) {
    const int64 at = global_thread_id();
    if (at >= args.count) return;
    const int64 column = at % args.length, start = at - column;
    const int64 place = args.origins ? place_in_merged_runs(args.keys + start, args.length, column, args.run)
                                     : place_in_first_run(args.keys + start, args.length, column);
    args.new_keys[start + place] = args.keys[at];
    args.new_origins[start + place] = args.origins ? args.origins[at] : column;
}

struct Searching {
    const Key* sorted;  // [rows][length]
    const Key* keys;    // [rows][keys_in_row]
    int64* places;
    int64 count, length, keys_in_row, after_ties;
};

KERNEL(search, Searching, 1) {
    const int64 at = global_thread_id();
    if (at >= args.count) return;
    const Key* sorted = args.sorted + at / args.keys_in_row * args.length;
    args.places[at] = count_before(sorted, args.length, args.keys[at], args.after_ties);
}
