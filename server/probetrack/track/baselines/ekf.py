"""The default tracker with an extended Kalman filter (EKF) in place of the UKF."""

from probetrack.common.records import METHODS
from probetrack.track.imm_ukf.tracker import UkfTracker
from probetrack.track.imm_ukf.ukf import LINEARIZED


class EkfTracker(UkfTracker):
    """The `ekf` method: K = P H' (H P H' + R)^-1, with the Jacobian H at the predicted state."""

    method_index = METHODS.index("ekf")
    sigma_point_scheme = LINEARIZED
