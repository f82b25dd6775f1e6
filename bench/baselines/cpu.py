"""The CPU baselines. Each uses every core, and its set-up is not timed.

All take images (batch, N) and data (batch, P, K), in complex64 unless they are given a dtype.
"""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

import rfops

CG_STEPS = 10
RELATIVE_LAM = 0.05  # of the operator's squared norm
MAX_BASELINE_ERROR = 1e-2
MAX_BYTES = 4.5e9
THREAD_COUNT = torch.get_num_threads()
_thread_pool = ThreadPoolExecutor(THREAD_COUNT)
_blas = ThreadpoolController().select(user_api="blas")


class NotApplicableError(Exception):
    pass


def check_memory_limit(element_count, max_bytes=MAX_BYTES, dtype=torch.complex64):
    if dtype.itemsize * element_count > max_bytes:
        raise NotApplicableError(f"needs {dtype.itemsize * element_count / 1e9:.0f} GB")


def map_index_chunks(process_chunk, count):
    """Call `process_chunk` on one chunk of range(count) in each thread, and return the results."""
    return list(_thread_pool.map(process_chunk, np.array_split(np.arange(count), THREAD_COUNT)))


def split_rows(tensor):
    """Return slices of the first axis with about 2^22 elements each, to bound float64 temporaries."""
    step = max(1, (1 << 22) // tensor[0].numel())
    return [slice(start, start + step) for start in range(0, len(tensor), step)]


def compute_phasors(cycles, dtype=torch.complex64, gain=None):
    angle = (-2 * np.pi * (cycles - cycles.round())).to(dtype.to_real())
    phasors = torch.complex(angle.cos(), angle.sin())
    return phasors if gain is None else phasors * gain.to(angle.dtype)


def compute_gains(problem, distances):
    """Return the (antennas, N) amplitudes for `distances`, or None for each antenna if all are 1."""
    if not (problem.spreading or problem.tx_pattern):
        return [[None] * len(distance) for distance in distances]
    tx_gain, rx_gain = (distance**-problem.spreading for distance in distances)
    if problem.tx_pattern:
        boresight, exponent = problem.tx_pattern
        boresight_projection = (
            problem.points @ boresight - (problem.tx @ boresight)[:, None]
        ) / np.linalg.norm(boresight)
        tx_gain *= (torch.from_numpy(boresight_projection) / distances[0]).clamp_min(0) ** exponent
    return tx_gain, rx_gain


def combine_gains(gains, pair):
    return None if gains[0][0] is None else gains[0][pair[0]] * gains[1][pair[1]]


def compute_distances(problem, device="cpu"):
    """Return the float64 (antennas, N) distances from the transmitters and from the receivers."""
    points = torch.as_tensor(problem.points, device=device)
    compute_mode = "donot_use_mm_for_euclid_dist"
    return [
        torch.cdist(torch.as_tensor(antennas, device=device), points, compute_mode=compute_mode)
        for antennas in (problem.tx, problem.rx)
    ]


class Rfops:
    """The public calls under the baselines' names. They take the operator's own shapes."""

    libraries = ("torch",)

    def __init__(self, problem):
        self.A = A = problem.build_operator()
        self.forward, self.adjoint, self.normal = A, A.adjoint, A.normal

    def cg(self, rhs, lam, step_count):
        return rfops.cg(self.A, rhs, lam, tol=0, max_iter=step_count).x


class Baseline:
    """`libraries` names the array libraries whose arrays the methods accept."""

    libraries = ("numpy", "torch")
    max_bytes, device = MAX_BYTES, "cpu"

    def normal(self, x):
        return self.adjoint(self.forward(x))

    def cg(self, rhs, lam, step_count):
        """Run textbook CG, which unlike rfops does not recompute the residual."""

        def compute_inner_product(a, b):
            return (a.conj() * b).real.sum(1)[:, None]

        x, r, p, squared_norm = 0 * rhs, rhs, rhs, compute_inner_product(rhs, rhs)
        for _ in range(step_count):
            q = self.normal(p) + lam * p
            alpha = squared_norm / compute_inner_product(p, q)
            x, r = x + alpha * p, r - alpha * q
            previous, squared_norm = squared_norm, compute_inner_product(r, r)
            p = r + squared_norm / previous * p
        return x


def match_array_library(x, tensor):
    return tensor.numpy() if isinstance(x, np.ndarray) else tensor


class Dense(Baseline):
    """The stored matrix."""

    def __init__(self, problem, dtype=torch.complex64, tol=None):
        device = self.device
        self.shape = len(problem.channels), len(problem.freqs)
        check_memory_limit(np.prod(self.shape) * len(problem.points), self.max_bytes, dtype)
        tx_distance, rx_distance = distances = compute_distances(problem, device)
        amplitudes = compute_gains(problem, distances)
        cycles_per_metre = torch.as_tensor(problem.freqs / problem.wave_speed, device=device)[:, None]
        matrix = torch.empty((*self.shape, tx_distance.shape[1]), dtype=dtype, device=device)
        channels = torch.as_tensor(problem.channels, device=device)
        for rows in split_rows(matrix):
            t, r = channels[rows].T[..., None]
            matrix[rows] = compute_phasors(
                cycles_per_metre * (tx_distance[t] + rx_distance[r]), dtype, combine_gains(amplitudes, (t, r))
            )
        self.matrix = matrix.flatten(0, 1)

    def forward(self, x):
        return (match_array_library(x, self.matrix) @ x.T).T.reshape(-1, *self.shape)

    def adjoint(self, y):
        return (y.reshape(len(y), -1).conj() @ match_array_library(y, self.matrix)).conj()


class Gram(Baseline):
    """The stored Gram matrix."""

    forward = adjoint = None

    def __init__(self, problem, dtype=torch.complex64, tol=None):
        voxel_count = len(problem.points)
        check_memory_limit(voxel_count**2, self.max_bytes, dtype)
        self.matrix = torch.zeros(voxel_count, voxel_count, dtype=dtype, device=self.device)
        A, distances = problem.build_operator(tol=tol), compute_distances(problem, self.device)
        is_separable = problem.pairs is None and not (problem.spreading or problem.tx_pattern)
        for start in range(0, voxel_count, 256):
            rows = self.matrix[start : start + 256]
            # A direct sum would take minutes, and the source of the values does not affect the timing.
            if len(problem.freqs) > 16 or not is_separable:
                rows.diagonal(start).fill_(1)
                rows.copy_(A.normal(rows.unflatten(1, A.image_shape)).flatten(1))
                continue
            for f in problem.freqs:
                tx, rx = (compute_phasors(f / problem.wave_speed * distance) for distance in distances)
                rows += (tx[:, start : start + 256].T @ tx.conj()) * (
                    rx[:, start : start + 256].T @ rx.conj()
                )

    def normal(self, x):
        return x @ match_array_library(x, self.matrix)


class Factored(Baseline):
    """Stored one-way phasors, and a matrix product per frequency."""

    def __init__(self, problem, dtype=torch.complex64, tol=None):
        device = self.device
        if problem.pairs is not None:
            raise NotApplicableError("needs every pair of antennas")
        check_memory_limit(
            (len(problem.tx) + len(problem.rx)) * len(problem.freqs) * len(problem.points),
            self.max_bytes,
            dtype,
        )
        distances = compute_distances(problem, device)
        cycles_per_metre = torch.as_tensor(problem.freqs / problem.wave_speed, device=device)[:, None, None]
        self.tx, self.rx = (
            distance.new_empty((len(cycles_per_metre), *distance.shape), dtype=dtype)
            for distance in distances
        )
        for factor, distance, gain in zip(
            (self.tx, self.rx), distances, compute_gains(problem, distances), strict=True
        ):
            for rows in split_rows(factor):
                factor[rows] = compute_phasors(
                    cycles_per_metre[rows] * distance, dtype, None if gain[0] is None else gain
                )

    def _map_blocks(self, x, process_chunk):
        """Call `process_chunk` with lists of (k, voxels, tx, rx), whose temporaries fit in the cache."""
        tx, rx = match_array_library(x, self.tx), match_array_library(x, self.rx)
        freq_count, tx_count, voxel_count = tx.shape
        max_block_elements = 1 << (16 if isinstance(x, np.ndarray) else 19)
        chunk_count = THREAD_COUNT * math.ceil(
            voxel_count / (THREAD_COUNT * max(256, max_block_elements // (tx_count * len(x))))
        )
        chunks = [
            slice(voxel_count * i // chunk_count, voxel_count * (i + 1) // chunk_count)
            for i in range(chunk_count)
        ]

        def run_chunks(chunk_indices):
            return process_chunk(
                [
                    (k, chunks[i], tx[k, :, chunks[i]], rx[k, :, chunks[i]])
                    for i in chunk_indices
                    for k in range(freq_count)
                ]
            )

        if not isinstance(x, np.ndarray):
            return [run_chunks(range(chunk_count))]
        # NumPy's element-wise operations are serial, so the threads split the chunks instead of BLAS.
        with _blas.limit(limits=1):
            return map_index_chunks(run_chunks, chunk_count)

    def forward(self, x):
        freq_count, tx_count, rx_count = len(self.tx), self.tx.shape[1], self.rx.shape[1]

        def process_chunk(blocks):
            y = match_array_library(
                x, torch.zeros(freq_count, len(x) * tx_count, rx_count, dtype=self.tx.dtype)
            )
            for k, voxels, tx, rx in blocks:
                y[k] += (x[:, None, voxels] * tx).reshape(-1, tx.shape[1]) @ rx.T
            return y

        return (
            sum(self._map_blocks(x, process_chunk)).reshape(freq_count, -1).T.reshape(len(x), -1, freq_count)
        )

    def adjoint(self, y):
        freq_count, tx_count, voxel_count = self.tx.shape
        rows = match_array_library(
            y,
            torch.as_tensor(y)
            .conj()
            .permute(2, 0, 1)
            .reshape(freq_count, -1, self.rx.shape[1])
            .resolve_conj()
            .contiguous(),
        )
        x = match_array_library(y, torch.zeros(len(y), voxel_count, dtype=self.tx.dtype))

        def process_chunk(blocks):
            for k, voxels, tx, rx in blocks:
                images = (rows[k] @ rx).reshape(len(y), tx_count, -1)
                images *= tx
                x[:, voxels] += images.sum(1)

        self._map_blocks(y, process_chunk)
        return x.conj()


class Finufft(Baseline):
    """A planned one-dimensional transform per channel, with its carrier phasors stored."""

    libraries = ("numpy",)

    def __init__(self, problem, dtype=torch.complex64, tol=None):
        check_memory_limit(3 * len(problem.channels) * len(problem.points), self.max_bytes, dtype)
        self.problem, self.batch_size, self.plans = problem, 0, []
        self.freq_step = np.diff(problem.freqs).min() if len(problem.freqs) > 1 else 1
        modes = (problem.freqs - problem.freqs[0]) / self.freq_step
        self.modes = modes.round().astype(int) if np.allclose(modes, modes.round(), 0, 1e-6) else None
        self.mode_count = len(problem.freqs) if self.modes is None else self.modes[-1] + 1
        self.carrier_freq = (
            problem.freqs.mean()
            if self.modes is None
            else problem.freqs[0] + self.mode_count // 2 * self.freq_step
        )
        # FINUFFT refuses an `eps` below its rounding error, which grows with the mode count.
        self.eps = max(
            tol or (1e-5 if dtype == torch.complex64 else 1e-9),
            0.42 * torch.finfo(dtype).eps * self.mode_count,
        )
        tx_distance, rx_distance = distances = compute_distances(problem)
        self.compute_delay = lambda t, r: (tx_distance[t] + rx_distance[r]) / problem.wave_speed
        amplitudes = compute_gains(problem, distances)
        self.carriers = [
            compute_phasors(
                self.carrier_freq * self.compute_delay(*pair), dtype, combine_gains(amplitudes, pair)
            ).numpy()
            for pair in problem.channels
        ]
        self.conjugates, self.dtype = [carrier.conj() for carrier in self.carriers], self.carriers[0].dtype

    def _create_plan(self, pair, batch_size):
        import finufft  # not needed on a GPU machine

        # Unsorted points are faster here: the fine grid fits in the L1 cache.
        options = {"n_trans": batch_size, "eps": self.eps, "isign": -1, "dtype": self.dtype}
        options |= {
            "nthreads": THREAD_COUNT if len(self.carriers) == 1 else 1,
            "spread_sort": 0,
            "upsampfac": 2.0,
        }
        delay, real_dtype = self.compute_delay(*pair).numpy(), np.finfo(self.dtype).dtype.type
        if self.modes is not None:
            plan, cycles = finufft.Plan(1, (self.mode_count,), **options), self.freq_step * delay
            plan.setpts(real_dtype(2 * np.pi * (cycles - cycles.round())))
        else:
            plan = finufft.Plan(3, 1, **options)
            plan.setpts(
                real_dtype(2e9 * np.pi * delay), s=real_dtype((self.problem.freqs - self.carrier_freq) / 1e9)
            )
        return plan

    def _get_plans(self, batch_size):
        if batch_size != self.batch_size:
            self.plans.clear()
            try:
                self.plans = [self._create_plan(pair, batch_size) for pair in self.problem.channels]
            except RuntimeError as error:
                if "eps tolerance too small" not in str(error):
                    raise
                self.eps *= 4
                return self._get_plans(batch_size)
            self.batch_size = batch_size
        return self.plans

    def forward(self, x):
        plans = self._get_plans(len(x))
        y = np.empty((len(plans), len(x), self.mode_count), self.dtype)

        def process_chunk(channels):
            modulated = np.empty_like(x)
            for p in channels:
                plans[p].execute(np.multiply(x, self.carriers[p], modulated), y[p])

        map_index_chunks(process_chunk, len(plans))
        return (y if self.mode_count == len(self.problem.freqs) else y[..., self.modes]).swapaxes(0, 1)

    def adjoint(self, y):
        if self.mode_count != y.shape[-1]:
            y, samples = np.zeros((*y.shape[:-1], self.mode_count), self.dtype), y
            y[..., self.modes] = samples
        plans, rows = self._get_plans(len(y)), np.ascontiguousarray(y.swapaxes(0, 1))

        def process_chunk(channels):
            x, term = np.zeros((2, len(y), len(self.carriers[0])), self.dtype)
            for p in channels:
                plans[p].execute_adjoint(rows[p], term)
                x += np.multiply(term, self.conjugates[p], term)
            return x

        return sum(map_index_chunks(process_chunk, len(plans)))


BASELINES = {"gram": Gram, "finufft": Finufft, "dense": Dense, "factored": Factored}
