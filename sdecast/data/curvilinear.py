"""The geometry of a grid whose cells each have their own latitude and longitude: rotated, projected or curvilinear.

`points` are the cells' centres on the unit sphere, shaped (y, x, 3).
"""

import numpy as np

EARTH_RADIUS = 6_371_000.0  # m
TOLERANCE = 0.05  # of a cell: rounded positions match, shifted grids do not
FLOAT32_ANGLE = 1e-6  # radians


def on_sphere(latitude: np.ndarray, longitude: np.ndarray) -> np.ndarray:
    """The unit vectors, (..., 3), at positions in degrees."""
    north, east = np.deg2rad(latitude, dtype=np.float64), np.deg2rad(longitude, dtype=np.float64)
    return np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], -1)


def in_degrees(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    x, y, z = np.moveaxis(points, -1, 0)
    return np.rad2deg(np.arctan2(z, np.hypot(x, y))), np.rad2deg(np.arctan2(y, x))


def areas(points: np.ndarray) -> np.ndarray:
    """Each cell's area in square metres: that of the parallelogram of its steps along y and x."""
    along_y, along_x = np.gradient(points, axis=(0, 1))
    return EARTH_RADIUS**2 * np.linalg.norm(np.cross(along_y, along_x), axis=-1)


def wraps(points: np.ndarray) -> bool:
    """Whether the last column is the first one's neighbour."""
    across_seam, before_seam = (_typical_distance(points[:, -1], points[:, other]) for other in (0, -2))
    return points.shape[1] > 3 and 0.5 * before_seam < across_seam < 1.5 * before_seam


def is_in_order(points: np.ndarray) -> bool:
    """Whether neighbours in the array are neighbours on Earth: two steps along an axis lead further than one."""
    for lines in points, points.swapaxes(0, 1):
        if len(lines) > 4 and _typical_distance(lines[2:], lines[:-2]) < 1.5 * _typical_distance(lines[1:], lines[:-1]):
            return False
    return True


def headings(points: np.ndarray) -> np.ndarray:
    """How far a step along y and one along x lead north and east, on average: (axis, direction)."""
    east = np.cross([0, 0, 1], points)
    north = np.cross(points, east)
    steps = np.stack(np.gradient(points, axis=(0, 1)))
    return np.einsum("ayxc,dyxc->ad", steps, np.stack([north, east]))


def matching_order(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The rows and columns of the points `theirs` that are `ours`, or None if they are other points."""
    if ours.shape != theirs.shape:
        return None
    slack = max(TOLERANCE * _typical_distance(ours[1:], ours[:-1]), FLOAT32_ANGLE)
    if np.abs(ours - theirs).max() < slack:
        return np.arange(ours.shape[0]), np.arange(ours.shape[1])
    from scipy.optimize import linear_sum_assignment  # SciPy takes a while to load, and most grids need none of it.

    # The row and the column through one shared cell hold one cell of every column and row.
    row, column = ours.shape[0] // 2, ours.shape[1] // 2
    their_row, their_column = np.unravel_index((theirs @ ours[row, column]).argmax(), ours.shape[:2])
    _, rows = linear_sum_assignment(ours[:, column] @ theirs[:, their_column].T, maximize=True)
    _, columns = linear_sum_assignment(ours[row] @ theirs[their_row].T, maximize=True)
    return (rows, columns) if np.abs(ours - theirs[np.ix_(rows, columns)]).max() < slack else None


def _typical_distance(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.median(np.linalg.norm(first - second, axis=-1)))
