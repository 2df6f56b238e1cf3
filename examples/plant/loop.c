/* The exported controller in a loop. A simulated ball stands in for the sensor and the coil. */
#include <math.h>
#include <stdio.h>

#include "controller.h"

int main(void) {
    double gap = 0.023, rate = 0;
    controller_state state;
    controller_reset(&state);
    for (int period = 0; period < 1 / CONTROLLER_PERIOD; ++period) {
        float observation[] = {gap, rate}, action[CONTROLLER_ACTION_SIZE];
        if (controller_step(&state, observation, action) != 0) return 1;
        for (int substep = 0; substep < 100; ++substep) {
            rate += CONTROLLER_PERIOD / 100 * (9.81 - 0.004 * action[0] / (gap * gap));
            gap += CONTROLLER_PERIOD / 100 * rate;
        }
    }
    printf("After a second the gap is %.3f mm.\n", 1000 * gap);
    return fabs(gap - 0.02) > 1e-5;
}
