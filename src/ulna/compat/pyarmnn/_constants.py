"""PyArmNN's enumerations, which are plain integers. The numbers are those of 20.08."""

DataType_Float16, DataType_Float32, DataType_QAsymmU8, DataType_Signed32, DataType_Boolean = range(5)
DataType_QSymmS16, DataType_QSymmS8, DataType_QAsymmS8, DataType_Signed64 = 5, 7, 8, 10
DataLayout_NCHW, DataLayout_NHWC, DataLayout_NDHWC, DataLayout_NCDHW = range(1, 5)

ActivationFunction_Sigmoid, ActivationFunction_TanH, ActivationFunction_Linear, ActivationFunction_ReLu = range(4)
ActivationFunction_BoundedReLu, ActivationFunction_SoftReLu, ActivationFunction_LeakyReLu = range(4, 7)
ActivationFunction_Abs, ActivationFunction_Sqrt, ActivationFunction_Square = range(7, 10)
ActivationFunction_Elu, ActivationFunction_HardSwish = range(10, 12)

UnaryOperation_Abs, UnaryOperation_Exp, UnaryOperation_Sqrt, UnaryOperation_Rsqrt, UnaryOperation_Neg = range(5)
UnaryOperation_LogicalNot, UnaryOperation_Log, UnaryOperation_Sin = range(5, 8)
ComparisonOperation_Equal, ComparisonOperation_Greater, ComparisonOperation_GreaterOrEqual = range(3)
ComparisonOperation_Less, ComparisonOperation_LessOrEqual, ComparisonOperation_NotEqual = range(3, 6)
LogicalBinaryOperation_LogicalAnd, LogicalBinaryOperation_LogicalOr = range(2)

ArgMinMaxFunction_Min, ArgMinMaxFunction_Max = range(2)
ReduceOperation_Sum, ReduceOperation_Max, ReduceOperation_Mean, ReduceOperation_Min, ReduceOperation_Prod = range(5)
NormalizationAlgorithmChannel_Across, NormalizationAlgorithmChannel_Within = range(2)
NormalizationAlgorithmMethod_LocalBrightness, NormalizationAlgorithmMethod_LocalContrast = range(2)

PoolingAlgorithm_Max, PoolingAlgorithm_Average, PoolingAlgorithm_L2 = range(3)
OutputShapeRounding_Floor, OutputShapeRounding_Ceiling = range(2)
PaddingMethod_IgnoreValue, PaddingMethod_Exclude = range(2)
PaddingMode_Constant, PaddingMode_Reflect, PaddingMode_Symmetric = range(3)
ResizeMethod_Bilinear, ResizeMethod_NearestNeighbor = range(2)

ShapeInferenceMethod_ValidateOnly, ShapeInferenceMethod_InferAndValidate = range(2)
MemorySource_Undefined, MemorySource_Malloc, MemorySource_DmaBuf, MemorySource_DmaBufProtected = 0, 1, 2, 4
ProfilingDetailsMethod_Undefined, ProfilingDetailsMethod_DetailsWithEvents = range(2)
ProfilingDetailsMethod_DetailsOnly = 2
