/* A controller written by ctrl_rl. It is C99, and needs only libm: no heap, no files, no global state.
 *
 * Observation, in float:
 *   [0] travel error
 *   [1] swing error
 *   [2] travel velocity
 *   [3] swing velocity
 */
#ifndef CTRL_RL_CONTROLLER_H
#define CTRL_RL_CONTROLLER_H

#ifdef __cplusplus
extern "C" {
#endif

#define CONTROLLER_OBSERVATION_SIZE 4
#define CONTROLLER_ACTION_SIZE 1
#define CONTROLLER_STATE_SIZE 1
/* Seconds between calls of controller_step, or 0 if the task did not say. */
#define CONTROLLER_PERIOD 0.02
/* Initialisers for arrays of the action's bounds. */
#define CONTROLLER_ACTION_LOW {-30.0}
#define CONTROLLER_ACTION_HIGH {30.0}

#define CONTROLLER_BAD_INPUT 1 /* a null pointer, NaN or infinity */
#define CONTROLLER_OVERFLOW 2  /* the observation is too large to work with */

typedef struct controller_state {
    float integrators[1];
} controller_state;

/* Call before the first step, and between episodes. */
void controller_reset(controller_state *state);

/* Returns 0 on success. On an error, neither the state nor the action is written. */
int controller_step(controller_state *state, const float *observation, float *action);

#define CONTROLLER_QPOS_SIZE 2
#define CONTROLLER_QVEL_SIZE 2
#define CONTROLLER_ACT_SIZE 0
/* An initialiser for the qpos that the controller was trained to hold. */
#define CONTROLLER_GOAL {0.0, 0.0}

/* Builds the observation from MuJoCo's arrays. A null goal means CONTROLLER_GOAL, and act may be null if
 * CONTROLLER_ACT_SIZE is 0. Returns 0 on success. */
int controller_observe(const double *qpos, const double *qvel, const double *goal, const double *act,
                       float *observation);

#ifdef __cplusplus
}
#endif
#endif
