"""S-ECA, the hybrid attention of LSA_YOLO (figure 5): SE and ECAM in parallel."""

from torch import Tensor, nn

from skyablate.nn.attention.ecam import Ecam
from skyablate.nn.attention.se import SqueezeExcitation
from skyablate.nn.layers.channels_last import broadcast_channels_last


class Seca(nn.Module):
    """Returns x * sigmoid(the mean of the two branches), where `average` selects what each branch contributes.

    `features` is the paper's form, which `attention=seca` selects: the outputs SE(x) and ECAM(x). `gates` averages
    their gates, and `logits` their logits, where ECAM's is the sum of its row and column logits. The default argument
    is `logits` because a stored config may omit the key. `depthwise` is passed to `Ecam`.
    """

    def __init__(self, channels: int, reduction: int = 16, average: str = "logits", depthwise: bool = True) -> None:
        super().__init__()
        if average not in ("features", "logits", "gates"):
            raise ValueError(f"average must be 'features', 'logits' or 'gates', not {average!r}")
        self.average = average
        self.channel = SqueezeExcitation(channels, reduction)
        self.location = Ecam(channels, depthwise)

    def forward(self, x: Tensor) -> Tensor:
        channel = self.channel.compute_logits(x)
        rows, columns = self.location.compute_logits(x)
        if self.average == "gates":
            return x * ((channel.sigmoid() + rows.sigmoid() * columns.sigmoid()) / 2).sigmoid()
        # Halving the strips instead of their sum saves a pass over the feature map.
        if self.average == "logits":
            logits = broadcast_channels_last((channel + rows) / 2, x) + broadcast_channels_last(columns / 2, x)
            return x * logits.sigmoid()
        # SE(x) + ECAM(x) = x * (SE's gate + ECAM's gate)
        gates = channel.sigmoid() / 2, rows.sigmoid() / 2, columns.sigmoid()
        channel_gate, row_gate, column_gate = (broadcast_channels_last(gate, x) for gate in gates)
        return x * (x * (channel_gate + row_gate * column_gate)).sigmoid()
