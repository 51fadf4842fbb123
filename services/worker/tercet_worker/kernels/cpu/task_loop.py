"""What each thread of the pool runs, in native code: the tasks of a program's operations.

Each thread starts on its own part of an operation's tasks and then steals from the others'. The next operation begins
once the tasks are done, not once every thread has arrived. So a thread that is late, or that the system has set aside
for another process, holds nobody up unless it is in the middle of a task.

Waiting threads spin only for about as long as a task takes, and then sleep.
"""

import time
from typing import NamedTuple

from tercet_worker.kernels.cpu.operation import Scratch, Step
from tercet_worker.kernels.cpu.simd.intrinsics import (
    INT,
    Ints,
    address_of_ints,
    atomic_add,
    atomic_load,
    atomic_swap,
    caller,
    ceil_div,
    clock_ns,
    ints_at,
    kernel,
    numba_type,
    read_byte,
    sleep_us,
    tuple_reader,
    word_format,
    write_byte,
)

LINE = 8
"""int64 values in a cache line. Counters that different threads write are kept a line apart."""


class Job(NamedTuple):
    program: Ints
    num_operations: int
    counters: Ints  # for each operation, the tasks that are finished, and those taken from each thread's part
    scratches: int  # the address of a `Scratch` for each thread
    step: Step


_job_at = tuple_reader(Job)
_JOB_WORDS, _STEP_WORDS, _SCRATCH_WORDS = (len(word_format(numba_type(kind))) for kind in (Job, Step, Scratch))
_NUM_TASKS, _RUN, _LENGTH, _ARGUMENTS = range(4)  # an operation's words in a `Program`
_num_tasks, _run_task = caller(2, INT), caller(4)

# The pool's state is an array of int64, with these fields.
THREADS, WAKE_READER, WAKE_WRITER, _LAUNCHES = range(4)
_CURRENT_LAUNCH, _ACTIVE, _SLEEPING, _JOB = LINE, 2 * LINE, 3 * LINE, 4 * LINE
STATE_WORDS = _JOB + _JOB_WORDS

_CLOCK = time.CLOCK_MONOTONIC
_SPIN_NS = 60_000


def thread_main(state_address: int, thread: int, job_address: int) -> None:
    """Thread 0 runs the job and returns. The others help with every job until the wake-up pipe is closed."""
    state = ints_at(state_address)
    if thread == 0:
        _launch(state, ints_at(job_address))
    seen = 0
    while True:
        if thread > 0 and not _await_launch(state, seen):
            return
        atomic_add(state + _ACTIVE, 1)
        launch = atomic_load(state + _CURRENT_LAUNCH)
        if launch:
            _run(state + _JOB, thread, state[THREADS])
            seen = launch
        atomic_add(state + _ACTIVE, -1)
        if thread == 0:
            atomic_swap(state + _CURRENT_LAUNCH, 0)
            return


@kernel
def _launch(state: Ints, words: Ints) -> None:
    _await_value(state + _ACTIVE, 0)  # a straggler may still be reading the last job
    for index in range(_JOB_WORDS):
        state[_JOB + index] = words[index]
    job = _job_at(words)
    for counter in range(job.num_operations * (state[THREADS] + 1)):
        job.counters[counter * LINE] = 0
    state[_LAUNCHES] += 1
    atomic_swap(state + _CURRENT_LAUNCH, state[_LAUNCHES])
    _wake_all(state)


@kernel
def _wake_all(state: Ints) -> None:
    for _ in range(atomic_swap(state + _SLEEPING, 0)):
        write_byte(state[WAKE_WRITER])


@kernel
def _await_launch(state: Ints, seen: int) -> bool:
    """False when the pool is closed."""
    deadline = clock_ns(_CLOCK) + _SPIN_NS
    while atomic_load(state + _CURRENT_LAUNCH) <= seen:
        if clock_ns(_CLOCK) > deadline:
            atomic_add(state + _SLEEPING, 1)
            if atomic_load(state + _CURRENT_LAUNCH) > seen:  # launched just now, perhaps before this thread was counted
                _wake_all(state)
            return read_byte(state[WAKE_READER]) != 0  # a signal that interrupts this is a harmless false alarm
    return True


@kernel
def _await_value(counter: Ints, value: int) -> None:
    if atomic_load(counter) != value:
        deadline = clock_ns(_CLOCK) + _SPIN_NS
        while atomic_load(counter) != value:
            if clock_ns(_CLOCK) > deadline:
                sleep_us(20)  # frees this core, perhaps for the very thread that is being waited for


@kernel
def _run(words: Ints, thread: int, threads: int) -> None:
    job, step = _job_at(words), address_of_ints(words + (_JOB_WORDS - _STEP_WORDS))
    op, scratch = job.program, job.scratches + 8 * _SCRATCH_WORDS * thread
    for index in range(job.num_operations):
        finished = job.counters + index * (threads + 1) * LINE
        arguments, done = address_of_ints(op + _ARGUMENTS), 0
        tasks = _num_tasks(op[_NUM_TASKS], arguments, step)
        for offset in range(threads):
            owner = (thread + offset) % threads
            taken = finished + (owner + 1) * LINE
            first, end = ceil_div(tasks * owner, threads), ceil_div(tasks * (owner + 1), threads)
            while first + atomic_load(taken) < end:
                task = first + atomic_add(taken, 1)
                if task >= end:
                    break
                _run_task(op[_RUN], arguments, step, task, scratch)
                done += 1
        if done:
            atomic_add(finished, done)
        _await_value(finished, tasks)
        op = op + op[_LENGTH]
