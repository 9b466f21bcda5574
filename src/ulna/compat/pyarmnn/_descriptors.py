"""The descriptors of layers. Fields are in the order in which PyArmNN's constructors take them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ulna.compat.pyarmnn import _constants as ann
from ulna.compat.pyarmnn._tensors import ConstTensor, TensorShape


class PermutationVector:
    def __init__(self, dimMappings: Iterable[int] = ()) -> None:
        self._axes = tuple(dimMappings)
        if sorted(self._axes) != list(range(len(self._axes))):
            raise RuntimeError(f"{self._axes} is not a permutation of the axes")

    def GetSize(self) -> int:
        return len(self._axes)

    def IsInverse(self, other: PermutationVector) -> bool:
        return self.GetSize() == other.GetSize() and all(self[axis] == place for place, axis in enumerate(other))

    def __getitem__(self, index: int) -> int:
        return self._axes[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self._axes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PermutationVector) and self._axes == other._axes


@dataclass
class _Window:
    m_PadLeft: int = 0
    m_PadRight: int = 0
    m_PadTop: int = 0
    m_PadBottom: int = 0
    m_StrideX: int = 0
    m_StrideY: int = 0
    m_DataLayout: int = ann.DataLayout_NCHW


@dataclass
class _Convolution(_Window):
    m_StrideX: int = 1
    m_StrideY: int = 1
    m_DilationX: int = 1
    m_DilationY: int = 1
    m_BiasEnabled: bool = False


class Convolution2dDescriptor(_Convolution):
    pass


class DepthwiseConvolution2dDescriptor(_Convolution):
    pass


@dataclass
class Convolution3dDescriptor(_Convolution):
    m_PadFront: int = 0
    m_PadBack: int = 0
    m_StrideZ: int = 1
    m_DilationZ: int = 1
    m_DataLayout: int = ann.DataLayout_NDHWC


@dataclass
class TransposeConvolution2dDescriptor(_Window):
    m_BiasEnabled: bool = False
    m_OutputShapeEnabled: bool = False
    m_OutputShape: Sequence[int] = field(default_factory=list)


@dataclass
class Pooling2dDescriptor(_Window):
    m_PoolType: int = ann.PoolingAlgorithm_Max
    m_PoolWidth: int = 0
    m_PoolHeight: int = 0
    m_OutputShapeRounding: int = ann.OutputShapeRounding_Floor
    m_PaddingMethod: int = ann.PaddingMethod_Exclude


@dataclass
class Pooling3dDescriptor(Pooling2dDescriptor):
    m_PadFront: int = 0
    m_PadBack: int = 0
    m_PoolDepth: int = 0
    m_StrideZ: int = 0
    m_DataLayout: int = ann.DataLayout_NCDHW


@dataclass
class ActivationDescriptor:
    m_Function: int = ann.ActivationFunction_Sigmoid
    m_A: float = 0.0
    m_B: float = 0.0


@dataclass
class ArgMinMaxDescriptor:
    m_Function: int = ann.ArgMinMaxFunction_Min
    m_Axis: int = -1
    m_Output_Type: int = ann.DataType_Signed32


@dataclass
class BatchNormalizationDescriptor:
    m_Eps: float = 1e-4
    m_DataLayout: int = ann.DataLayout_NCHW


@dataclass
class BatchToSpaceNdDescriptor:
    m_BlockShape: Sequence[int] = field(default_factory=lambda: [1, 1])
    m_Crops: Sequence[tuple[int, int]] = field(default_factory=lambda: [(0, 0), (0, 0)])
    m_DataLayout: int = ann.DataLayout_NCHW


@dataclass
class ChannelShuffleDescriptor:
    m_NumGroups: int = 0
    m_Axis: int = 0


@dataclass
class ComparisonDescriptor:
    m_Operation: int = ann.ComparisonOperation_Equal


@dataclass
class DepthToSpaceDescriptor:
    m_BlockSize: int = 1
    m_DataLayout: int = ann.DataLayout_NHWC


@dataclass
class DetectionPostProcessDescriptor:
    m_MaxDetections: int = 0
    m_NumClasses: int = 0
    m_MaxClassesPerDetection: int = 1
    m_DetectionsPerClass: int = 1
    m_NmsScoreThreshold: float = 0.0
    m_NmsIouThreshold: float = 0.0
    m_UseRegularNms: bool = False
    m_ScaleX: float = 0.0
    m_ScaleY: float = 0.0
    m_ScaleW: float = 0.0
    m_ScaleH: float = 0.0


@dataclass
class ElementwiseUnaryDescriptor:
    m_Operation: int = ann.UnaryOperation_Abs


@dataclass
class FakeQuantizationDescriptor:
    m_Min: float = -6.0
    m_Max: float = 6.0


@dataclass
class FillDescriptor:
    m_Value: float = 0.0


@dataclass
class FullyConnectedDescriptor:
    m_BiasEnabled: bool = False
    m_TransposeWeightMatrix: bool = False
    m_ConstantWeights: bool = True


@dataclass
class GatherDescriptor:
    m_Axis: int = 0


@dataclass
class InstanceNormalizationDescriptor:
    m_Gamma: float = 1.0
    m_Beta: float = 0.0
    m_Eps: float = 1e-12
    m_DataLayout: int = ann.DataLayout_NCHW


@dataclass
class L2NormalizationDescriptor:
    m_Eps: float = 1e-12
    m_DataLayout: int = ann.DataLayout_NCHW


@dataclass
class LogicalBinaryDescriptor:
    m_Operation: int = ann.LogicalBinaryOperation_LogicalAnd


@dataclass
class LstmDescriptor:
    m_ActivationFunc: int = 1
    m_ClippingThresCell: float = 0.0
    m_ClippingThresProj: float = 0.0
    m_CifgEnabled: bool = True
    m_PeepholeEnabled: bool = False
    m_ProjectionEnabled: bool = False
    m_LayerNormEnabled: bool = False


@dataclass
class MeanDescriptor:
    m_Axis: Sequence[int] = field(default_factory=list)
    m_KeepDims: bool = False


@dataclass
class NormalizationDescriptor:
    m_NormChannelType: int = ann.NormalizationAlgorithmChannel_Across
    m_NormMethodType: int = ann.NormalizationAlgorithmMethod_LocalBrightness
    m_NormSize: int = 0
    m_Alpha: float = 0.0
    m_Beta: float = 0.0
    m_K: float = 0.0
    m_DataLayout: int = ann.DataLayout_NCHW


@dataclass
class PadDescriptor:
    m_PadList: Sequence[tuple[int, int]] = field(default_factory=list)
    m_PadValue: float = 0.0
    m_PaddingMode: int = ann.PaddingMode_Constant


@dataclass
class PermuteDescriptor:
    m_DimMappings: PermutationVector = field(default_factory=PermutationVector)


@dataclass
class ReduceDescriptor:
    m_KeepDims: bool = False
    m_vAxis: Sequence[int] = field(default_factory=list)
    m_ReduceOperation: int = ann.ReduceOperation_Sum


@dataclass
class ReshapeDescriptor:
    m_TargetShape: TensorShape = field(default_factory=TensorShape)


@dataclass
class ResizeDescriptor:
    m_TargetWidth: int = 0
    m_TargetHeight: int = 0
    m_Method: int = ann.ResizeMethod_NearestNeighbor
    m_DataLayout: int = ann.DataLayout_NCHW
    m_AlignCorners: bool = False
    m_HalfPixelCenters: bool = False


@dataclass
class SliceDescriptor:
    m_Begin: Sequence[int] = field(default_factory=list)
    m_Size: Sequence[int] = field(default_factory=list)


@dataclass
class SoftmaxDescriptor:
    m_Beta: float = 1.0
    m_Axis: int = -1


@dataclass
class SpaceToBatchNdDescriptor:
    m_BlockShape: Sequence[int] = field(default_factory=lambda: [1, 1])
    m_PadList: Sequence[tuple[int, int]] = field(default_factory=lambda: [(0, 0), (0, 0)])
    m_DataLayout: int = ann.DataLayout_NCHW


class SpaceToDepthDescriptor(DepthToSpaceDescriptor):
    pass


@dataclass
class StackDescriptor:
    m_Axis: int = 0
    m_NumInputs: int = 0
    m_InputShape: TensorShape = field(default_factory=TensorShape)


@dataclass
class StandInDescriptor:
    m_NumInputs: int = 0
    m_NumOutputs: int = 0


@dataclass
class StridedSliceDescriptor:
    m_Begin: Sequence[int] = field(default_factory=list)
    m_End: Sequence[int] = field(default_factory=list)
    m_Stride: Sequence[int] = field(default_factory=list)
    m_BeginMask: int = 0
    m_EndMask: int = 0
    m_ShrinkAxisMask: int = 0
    m_EllipsisMask: int = 0
    m_NewAxisMask: int = 0
    m_DataLayout: int = ann.DataLayout_NCHW


class TransposeDescriptor(PermuteDescriptor):
    pass


@dataclass
class QuantizedLstmInputParams:
    m_InputToInputWeights: ConstTensor | None = None
    m_InputToForgetWeights: ConstTensor | None = None
    m_InputToCellWeights: ConstTensor | None = None
    m_InputToOutputWeights: ConstTensor | None = None
    m_RecurrentToInputWeights: ConstTensor | None = None
    m_RecurrentToForgetWeights: ConstTensor | None = None
    m_RecurrentToCellWeights: ConstTensor | None = None
    m_RecurrentToOutputWeights: ConstTensor | None = None
    m_InputGateBias: ConstTensor | None = None
    m_ForgetGateBias: ConstTensor | None = None
    m_CellBias: ConstTensor | None = None
    m_OutputGateBias: ConstTensor | None = None


@dataclass
class LstmInputParams(QuantizedLstmInputParams):
    m_CellToInputWeights: ConstTensor | None = None
    m_CellToForgetWeights: ConstTensor | None = None
    m_CellToOutputWeights: ConstTensor | None = None
    m_ProjectionWeights: ConstTensor | None = None
    m_ProjectionBias: ConstTensor | None = None
    m_InputLayerNormWeights: ConstTensor | None = None
    m_ForgetLayerNormWeights: ConstTensor | None = None
    m_CellLayerNormWeights: ConstTensor | None = None
    m_OutputLayerNormWeights: ConstTensor | None = None


@dataclass(init=False)
class ConcatDescriptor:
    """Where each input starts in the output."""

    _origins: list[list[int]]
    _axis: int = field(compare=False)

    def __init__(self, numViews: int = 0, numDimensions: int = 4) -> None:
        self._origins, self._axis = [[0] * numDimensions for _ in range(numViews)], 1

    def GetNumViews(self) -> int:
        return len(self._origins)

    def GetNumDimensions(self) -> int:
        return len(self._origins[0]) if self._origins else 0

    def GetViewOrigin(self, idx: int) -> list[int]:
        return list(self._origins[idx])

    def SetViewOriginCoord(self, view: int, coord: int, value: int) -> None:
        _set_coordinate(self._origins, view, coord, value)

    def GetConcatAxis(self) -> int:
        return self._axis

    def SetConcatAxis(self, concatAxis: int) -> None:
        self._axis = concatAxis


@dataclass(init=False)
class SplitterDescriptor(ConcatDescriptor):
    """The origin and the size of each output in the input."""

    _sizes: list[list[int]]

    def __init__(self, numViews: int = 0, numDimensions: int = 4) -> None:
        super().__init__(numViews, numDimensions)
        self._sizes = [[0] * numDimensions for _ in range(numViews)]

    def GetViewSizes(self, idx: int) -> list[int]:
        return list(self._sizes[idx])

    def SetViewSize(self, view: int, coord: int, value: int) -> None:
        _set_coordinate(self._sizes, view, coord, value)

    def GetOrigins(self) -> ConcatDescriptor:
        origins = ConcatDescriptor()
        origins._origins = [list(origin) for origin in self._origins]
        return origins


def _set_coordinate(table: list[list[int]], view: int, coord: int, value: int) -> None:
    if not (0 <= view < len(table) and 0 <= coord < len(table[view])):
        raise RuntimeError(f"the descriptor has no view {view} with a dimension {coord}")
    table[view][coord] = value


def CreateDescriptorForConcatenation(shapes: Sequence[TensorShape], concatenationDimension: int) -> ConcatDescriptor:
    sizes, axis = [tuple(shape) for shape in shapes], concatenationDimension
    if len({(len(size), size[:axis], size[axis + 1 :]) for size in sizes}) != 1 or not 0 <= axis < len(sizes[0]):
        raise RuntimeError(f"the shapes {sizes} cannot be joined along dimension {axis}")
    descriptor = ConcatDescriptor(len(sizes), len(sizes[0]))
    descriptor.SetConcatAxis(axis)
    for view in range(len(sizes)):
        descriptor.SetViewOriginCoord(view, axis, sum(size[axis] for size in sizes[:view]))
    return descriptor
