// Padding, and encodings made of others.
#pragma once
#include "fields/encodings/sample.cuh"

template <int COLUMNS, class Value>
struct Constant : WithoutParameters {
    static constexpr int WIDTH = COLUMNS;

    template <int COLUMN, class Sink>
    static DEVICE void encode(const Sample& sample, const Sink& sink) {
        if (!sample.in_first_slice()) return;
        const Number value = Number::constant(Value::VALUE);
        constexpr int END = COLUMN + WIDTH;
        if (WIDTH && COLUMN % 2) sink.put(COLUMN, value);
        for (int column = round_up(COLUMN, 2); column + 1 < END; column += 2) sink.put_pair(column, {value, value});
        if (WIDTH && END % 2) sink.put(END - 1, value);
    }

    template <int COLUMN, class Cotangent, class InputGradient>
    static DEVICE void pull_input(const Sample&, const Cotangent&, InputGradient&) {}
};

// Calls visit(child, its position, its first column) on each of a list of encodings.
template <int POSITION, int COLUMN, class Visit>
DEVICE void for_each_child(const Visit&) {}

template <int POSITION, int COLUMN, class First, class... Rest, class Visit>
DEVICE void for_each_child(const Visit& visit) {
    visit(First{}, Index<POSITION>{}, Index<COLUMN>{});
    for_each_child<POSITION + 1, COLUMN + First::WIDTH, Rest...>(visit);
}

template <class... Children>
struct Concatenation {
    static constexpr int WIDTH = (0 + ... + Children::WIDTH);

    template <int COLUMN, class Sink>
    static DEVICE void encode(const Sample& sample, const Sink& sink) {
        for_each_child<0, COLUMN, Children...>([&](auto child, auto, auto column) {
            child.template encode<decltype(column)::VALUE>(sample, sink);
        });
    }

    template <int COLUMN, class Cotangent, class InputGradient>
    static DEVICE void pull_input(const Sample& sample, const Cotangent& g, InputGradient& dx) {
        for_each_child<0, COLUMN, Children...>([&](auto child, auto, auto column) {
            child.template pull_input<decltype(column)::VALUE>(sample, g, dx);
        });
    }

    template <int COLUMN, class Cotangent, class Target>
    static DEVICE void pull_parameters(const Sample& sample, const Cotangent& g, Target& target) {
        for_each_child<0, COLUMN, Children...>([&](auto child, auto, auto column) {
            child.template pull_parameters<decltype(column)::VALUE>(sample, g, target);
        });
    }
};

// The sum or product of children of equal width. Their values meet in the thread's local memory, through calls:
// inline, the code would multiply with each level of nesting.
template <bool PRODUCT, class... Children>
struct Reduction {
    static constexpr int COUNT = sizeof...(Children), WIDTH = Concatenation<Children...>::WIDTH / COUNT;

    template <int COLUMN, class Sink>
    static DEVICE void encode(const Sample& sample, const Sink& sink) {
        if (!sample.in_first_slice()) return;
        const Values values(sample.with_all_levels());
        #pragma unroll 1
        for (int column = 0; column < WIDTH; ++column) sink.put(COLUMN + column, values.combined(column, -1));
    }

    template <int COLUMN, class Cotangent, class InputGradient>
    static DEVICE void pull_input(const Sample& sample, const Cotangent& g, InputGradient& dx) {
        pull<COLUMN>(sample, g, [&](auto child, const Sample& whole, const auto& own) {
            child.template pull_input<0>(whole, own, dx);
        });
    }

    template <int COLUMN, class Cotangent, class Target>
    static DEVICE void pull_parameters(const Sample& sample, const Cotangent& g, Target& target) {
        pull<COLUMN>(sample, g, [&](auto child, const Sample& whole, const auto& own) {
            child.template pull_parameters<0>(whole, own, target);
        });
    }

private:
    struct Values {
        mutable Number at[larger(COUNT * WIDTH, 1)];

        DEVICE_CALL explicit Values(const Sample& sample) {
            Concatenation<Children...>::template encode<0>(sample, *this);
        }
        DEVICE void put(int column, const Number& value) const { at[column] = value; }
        DEVICE void put_pair(int column, const NumberPair& pair) const {
            at[column] = pair[0], at[column + 1] = pair[1];
        }

        DEVICE_CALL Number combined(int column, int left_out) const {
            Number total = Number::constant(PRODUCT);
            #pragma unroll 1
            for (int child = 0; child < COUNT; ++child) {
                const Number& value = at[child * WIDTH + column];
                if (child != left_out) total = PRODUCT ? total * value : total + value;
            }
            return total;
        }
    };

    // Calls pull_child(child, sample, the child's own cotangent) on each child.
    template <int COLUMN, class Cotangent, class PullChild>
    static DEVICE void pull(const Sample& sample, const Cotangent& g, const PullChild& pull_child) {
        if (!sample.in_first_slice()) return;
        const Sample whole = sample.with_all_levels();
        if constexpr (PRODUCT) {
            const Values values(whole);
            for_each_child<0, 0, Children...>([&](auto child, int position, auto) {
                pull_child(child, whole,
                           [&](int column) { return g(COLUMN + column) * values.combined(column, position); });
            });
        } else {
            for_each_child<0, 0, Children...>([&](auto child, auto, auto) {
                pull_child(child, whole, [&](int column) { return g(COLUMN + column); });
            });
        }
    }
};
