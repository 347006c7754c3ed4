// Pixels to rays. A thread owns a pixel. A lens model says where a direction lands, so Newton's method inverts it.
//
// Generated: NEWTON_STEPS, TOLERANCE.
#include "generated.cuh"
#include "render/samples.cuh"

struct Lens {
    float focal[2], centre[2];
    float radial[4], tangential[2];
    float is_fisheye;

    // Where (x, y) lands, and the symmetric Jacobian of that.
    struct Image { float x, y, xx, xy, yy; };

    DEVICE Image distort(float x, float y) const {
        const float q = x * x + y * y, p1 = tangential[0], p2 = tangential[1];
        const float scale = 1 + q * (radial[0] + q * (radial[1] + q * (radial[2] + q * radial[3])));
        const float slope = 2 * (radial[0] + q * (2 * radial[1] + q * (3 * radial[2] + q * 4 * radial[3])));
        return {x * scale + 2 * p1 * x * y + p2 * (q + 2 * x * x), y * scale + 2 * p2 * x * y + p1 * (q + 2 * y * y),
                scale + slope * x * x + 2 * p1 * y + 6 * p2 * x, slope * x * y + 2 * p1 * x + 2 * p2 * y,
                scale + slope * y * y + 2 * p2 * x + 6 * p1 * y};
    }

    // False if no direction lands there, but for those where the model has folded back on itself.
    DEVICE bool undistort(float u, float v, float& x, float& y) const {
        x = u, y = v;
        for (int step = 0; step < NEWTON_STEPS; ++step) {
            const Image at = distort(x, y);
            const float dx = at.x - u, dy = at.y - v, determinant = at.xx * at.yy - at.xy * at.xy;
            x -= (at.yy * dx - at.xy * dy) / determinant;
            y -= (at.xx * dy - at.xy * dx) / determinant;
            if (fabs(dx) + fabs(dy) <= float(TOLERANCE) * (1 + fabs(u) + fabs(v))) return determinant > 0 && at.xx > 0;
        }
        return false;
    }

    // A unit vector with x right, y up and the view along -z. A fisheye's radius is an angle.
    DEVICE bool direction(const float (&pixel)[2], Vector3& result) const {
        float x, y;
        if (!undistort((pixel[0] - centre[0]) / focal[0], (pixel[1] - centre[1]) / focal[1], x, y)) return false;
        const float radius = sqrt(x * x + y * y), forward = is_fisheye ? cos(radius) : 1 / sqrt(1 + radius * radius);
        const float across = !is_fisheye ? forward : radius > 0 ? sin(radius) / radius : 1;
        result[0] = x * across, result[1] = -y * across, result[2] = -forward;
        return !is_fisheye || radius <= 3.14159265f;
    }
};

using Pose = float[3][4];

struct Arguments {
    const int64* indices;
    const float (*pixels)[2];
    const Lens* lenses;
    const Pose* poses;  // Null for rays in the camera's own axes.
    Vector3 *origins, *directions;
    int64 rays, cameras;
};

KERNEL(unproject, Arguments, 1) {
    const int64 ray = global_thread_id();
    if (ray >= args.rays) return;
    const int64 camera = args.indices[ray];
    Vector3 local;
    const bool exists = 0 <= camera && camera < args.cameras && args.lenses[camera].direction(args.pixels[ray], local);
    #pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
        float origin = 0, direction = exists ? local[axis] : 0;
        if (exists && args.poses) {
            const float(&row)[4] = args.poses[camera][axis];
            origin = row[3];
            direction = row[0] * local[0] + row[1] * local[1] + row[2] * local[2];
        }
        args.origins[ray][axis] = origin;
        args.directions[ray][axis] = direction;
    }
}
