//! Every entry point of the driver, and those of other libraries that pin GPU memory, and what gpunap does about it.
//!
//! One that a newer driver adds is gated and counts as writing anything, if it is reached through `dlsym` or
//! `cuGetProcAddress`.

use super::Class::{After, Before, Gated, Hook, Launch, Library, Lookup, Ungated, Writes, Writing};
use super::entry_points;
use crate::dirty::{copies, graphs, handles, images, launches, trust};
use crate::hooks::{alloc, capture, context, hide, ipc, memops, multicast, pointer, rdma, share, vmm};

/// Calls that never touch the GPU or its memory. They go straight to the driver.
pub const HARMLESS: &str = "
    cuCheckpointProcessCheckpoint cuCheckpointProcessGetRestoreThreadId cuCheckpointProcessGetState
    cuCheckpointProcessLock cuCheckpointProcessRestore cuCheckpointProcessUnlock cuCtxGetCurrent cuCtxGetDevice
    cuCtxGetDevice_v2 cuDeviceGet cuDeviceGetByPCIBusId cuDeviceGetCount cuDeviceGetName
    cuDeviceGetPCIBusId cuDeviceGetUuid cuDeviceGetUuid_v2 cuDevicePrimaryCtxGetState cuDeviceTotalMem
    cuDeviceTotalMem_v2 cuDriverGetVersion cuGetErrorName cuGetErrorString cuThreadExchangeStreamCaptureMode
    cuCheckpointOperationComplete
";

const NULL: i32 = 0;
/// `IBV_REREG_MR_ERR_INPUT`.
const REGION_UNCHANGED: i32 = -1;
/// `CU_FILE_DRIVER_NOT_INITIALIZED`.
const NO_STORAGE: i32 = 5001;

entry_points! {
    Lookup => cuGetProcAddress cuGetProcAddress_v2;
    Hook(context::init) => cuInit;
    Hook(context::create) =>
        cuCtxCreate cuCtxCreate_v2 cuCtxCreate_v3 cuCtxCreate_v4 cuGLCtxCreate cuGLCtxCreate_v2 cuVDPAUCtxCreate
        cuVDPAUCtxCreate_v2;
    Hook(context::destroy) => cuCtxDestroy cuCtxDestroy_v2;
    Hook(context::detach) => cuCtxDetach;
    Hook(context::end_primary) =>
        cuDevicePrimaryCtxRelease cuDevicePrimaryCtxRelease_v2 cuDevicePrimaryCtxReset cuDevicePrimaryCtxReset_v2;
    Hook(context::create_green) => cuGreenCtxCreate;
    Hook(context::destroy_green) => cuGreenCtxDestroy;
    Hook(context::enable_peer) => cuCtxEnablePeerAccess;
    Hook(context::disable_peer) => cuCtxDisablePeerAccess;
    Hook(capture::begin) =>
        cuStreamBeginCapture cuStreamBeginCaptureToGraph cuStreamBeginCaptureToGraph_ptsz cuStreamBeginCapture_ptsz
        cuStreamBeginCapture_v2 cuStreamBeginCapture_v2_ptsz cuStreamBeginRecaptureToGraph
        cuStreamBeginRecaptureToGraph_ptsz;
    Hook(capture::begin_for_graphics) => cuStreamBeginCaptureToCig cuStreamBeginCaptureToCig_ptsz;
    Hook(capture::end) =>
        cuStreamEndCapture cuStreamEndCapture_ptsz cuStreamEndCaptureToCig cuStreamEndCaptureToCig_ptsz;
    Hook(capture::destroy_stream) => cuStreamDestroy cuStreamDestroy_v2;
    Hook(alloc::alloc) => cuMemAlloc_v2;
    Hook(alloc::alloc_pitch) => cuMemAllocPitch_v2;
    Hook(alloc::alloc_pooled) =>
        cuMemAllocAsync cuMemAllocAsync_ptsz cuMemAllocFromPoolAsync cuMemAllocFromPoolAsync_ptsz;
    Hook(alloc::alloc_managed) => cuMemAllocManaged;
    Hook(alloc::free) => cuMemFree_v2;
    Hook(alloc::free_async) => cuMemFreeAsync cuMemFreeAsync_ptsz;
    Hook(pointer::address_range) => cuMemGetAddressRange_v2;
    Hook(pointer::attribute) => cuPointerGetAttribute;
    Hook(pointer::attributes) => cuPointerGetAttributes;
    Hook(pointer::set_attribute) => cuPointerSetAttribute;
    Hook(memops::copy_out) => cuMemcpyDtoA_v2 cuMemcpyDtoA_v2_ptds;
    Hook(vmm::create) => cuMemCreate;
    Hook(vmm::release) => cuMemRelease;
    Hook(vmm::map) => cuMemMap;
    Hook(vmm::unmap) => cuMemUnmap;
    Hook(vmm::set_access) => cuMemSetAccess;
    Hook(vmm::retain) => cuMemRetainAllocationHandle;
    Hook(vmm::properties) => cuMemGetAllocationPropertiesFromHandle;
    Hook(share::export) => cuMemExportToShareableHandle;
    Hook(share::import) => cuMemImportFromShareableHandle;
    Hook(share::export_range) => cuMemGetHandleForAddressRange;
    Hook(share::export_pooled) => cuMemPoolExportPointer;
    Hook(multicast::create) => cuMulticastCreate;
    Hook(multicast::add_device) => cuMulticastAddDevice;
    Hook(multicast::bind_handle) => cuLogicalEndpointBindMem cuMulticastBindMem cuMulticastBindMem_v2;
    Hook(multicast::bind_address) => cuLogicalEndpointBindAddr cuMulticastBindAddr cuMulticastBindAddr_v2;
    Hook(multicast::unbind) => cuLogicalEndpointUnbind cuMulticastUnbind;
    Hook(multicast::open_endpoint) => cuLogicalEndpointCreate cuLogicalEndpointImport;
    Hook(multicast::destroy_endpoint) => cuLogicalEndpointDestroy;
    Ungated(hide::attribute) => cuDeviceGetAttribute;
    Hook(hide::multicast_granularity) => cuMulticastGetGranularity;
    Hook(hide::create_pool) => cuMemPoolCreate;
    Hook(ipc::get_handle) => cuIpcGetMemHandle;
    Hook(ipc::open) => cuIpcOpenMemHandle cuIpcOpenMemHandle_v2;
    Hook(ipc::close) => cuIpcCloseMemHandle;
    Hook(ipc::export_event) => cuIpcGetEventHandle;
    Hook(ipc::open_event) => cuIpcOpenEventHandle;
    Hook(ipc::destroy_event) => cuEventDestroy cuEventDestroy_v2;

    Library(rdma::register, NULL) => ibv_reg_mr ibv_reg_mr_iova ibv_reg_mr_iova2 mlx5dv_devx_umem_reg;
    Library(rdma::register_described, NULL) => ibv_reg_mr_ex;
    Library(rdma::register_umem_described, NULL) => mlx5dv_devx_umem_reg_ex;
    Library(rdma::register_again, REGION_UNCHANGED) => ibv_rereg_mr;
    Library(rdma::deregister, libc::ENOSYS) => ibv_dereg_mr mlx5dv_devx_umem_dereg;
    Library(rdma::register_for_storage, NO_STORAGE) => cuFileBufRegister;
    Library(rdma::deregister_for_storage, NO_STORAGE) => cuFileBufDeregister;
    Library(rdma::pin::<5>, libc::ENOSYS) => gdr_pin_buffer;
    Library(rdma::pin::<4>, libc::ENOSYS) => gdr_pin_buffer_v2;
    Library(rdma::unpin, libc::ENOSYS) => gdr_unpin_buffer;
    Library(rdma::unpin_all, libc::ENOSYS) => gdr_close;

    Ungated(trust::export_table) => cuGetExportTable;
    Launch(launches::plain, 0) => cuLaunchKernel cuLaunchKernel_ptsz;
    Launch(launches::configured, 1) => cuLaunchKernelEx cuLaunchKernelEx_ptsz;
    Launch(launches::cooperative, 0) => cuLaunchCooperativeKernel cuLaunchCooperativeKernel_ptsz;
    Writing(launches::on_many_devices) => cuLaunchCooperativeKernelMultiDevice;
    Writing(copies::linear::<2>) =>
        cuMemcpy cuMemcpyAsync cuMemcpyAsync_ptsz cuMemcpyDtoDAsync_v2 cuMemcpyDtoDAsync_v2_ptsz cuMemcpyDtoD_v2
        cuMemcpyDtoD_v2_ptds cuMemcpyDtoHAsync_v2 cuMemcpyDtoHAsync_v2_ptsz cuMemcpyDtoH_v2 cuMemcpyDtoH_v2_ptds
        cuMemcpyHtoDAsync_v2 cuMemcpyHtoDAsync_v2_ptsz cuMemcpyHtoD_v2 cuMemcpyHtoD_v2_ptds cuMemcpy_ptds
        cuMemcpyWithAttributesAsync cuMemcpyWithAttributesAsync_ptsz;
    Writing(copies::linear::<3>) => cuMemcpyAtoD_v2 cuMemcpyAtoD_v2_ptds;
    Writing(copies::linear::<4>) => cuMemcpyPeer cuMemcpyPeerAsync cuMemcpyPeerAsync_ptsz cuMemcpyPeer_ptds;
    Writing(copies::flat) =>
        cuMemcpy2DAsync_v2 cuMemcpy2DAsync_v2_ptsz cuMemcpy2DUnaligned_v2 cuMemcpy2DUnaligned_v2_ptds cuMemcpy2D_v2
        cuMemcpy2D_v2_ptds;
    Writing(copies::solid) =>
        cuMemcpy3DAsync_v2 cuMemcpy3DAsync_v2_ptsz cuMemcpy3DPeer cuMemcpy3DPeerAsync cuMemcpy3DPeerAsync_ptsz
        cuMemcpy3DPeer_ptds cuMemcpy3D_v2 cuMemcpy3D_v2_ptds;
    Writing(copies::batch) =>
        cuMemcpyBatchAsync cuMemcpyBatchAsync_ptsz cuMemcpyBatchAsync_v2 cuMemcpyBatchAsync_v2_ptsz;
    Writing(copies::solid_batch) =>
        cuMemcpy3DBatchAsync cuMemcpy3DBatchAsync_ptsz cuMemcpy3DBatchAsync_v2 cuMemcpy3DBatchAsync_v2_ptsz;
    Writing(copies::fill::<1>) => cuMemsetD8Async cuMemsetD8Async_ptsz cuMemsetD8_v2 cuMemsetD8_v2_ptds;
    Writing(copies::fill::<2>) => cuMemsetD16Async cuMemsetD16Async_ptsz cuMemsetD16_v2 cuMemsetD16_v2_ptds;
    Writing(copies::fill::<4>) => cuMemsetD32Async cuMemsetD32Async_ptsz cuMemsetD32_v2 cuMemsetD32_v2_ptds;
    Writing(copies::fill_flat::<1>) => cuMemsetD2D8Async cuMemsetD2D8Async_ptsz cuMemsetD2D8_v2 cuMemsetD2D8_v2_ptds;
    Writing(copies::fill_flat::<2>) =>
        cuMemsetD2D16Async cuMemsetD2D16Async_ptsz cuMemsetD2D16_v2 cuMemsetD2D16_v2_ptds;
    Writing(copies::fill_flat::<4>) =>
        cuMemsetD2D32Async cuMemsetD2D32Async_ptsz cuMemsetD2D32_v2 cuMemsetD2D32_v2_ptds;
    Writing(copies::value::<4>) =>
        cuStreamWriteValue32 cuStreamWriteValue32_ptsz cuStreamWriteValue32_v2 cuStreamWriteValue32_v2_ptsz;
    Writing(copies::value::<8>) =>
        cuStreamWriteValue64 cuStreamWriteValue64_ptsz cuStreamWriteValue64_v2 cuStreamWriteValue64_v2_ptsz;
    Writing(copies::operations) =>
        cuStreamBatchMemOp cuStreamBatchMemOp_ptsz cuStreamBatchMemOp_v2 cuStreamBatchMemOp_v2_ptsz;
    Writing(graphs::launch) => cuGraphLaunch cuGraphLaunch_ptsz;
    After(graphs::instantiate) =>
        cuGraphInstantiate cuGraphInstantiateWithFlags cuGraphInstantiateWithParams cuGraphInstantiateWithParams_ptsz
        cuGraphInstantiate_v2;
    After(graphs::update) => cuGraphExecUpdate cuGraphExecUpdate_v2;
    After(graphs::set_kernel) => cuGraphExecKernelNodeSetParams cuGraphExecKernelNodeSetParams_v2;
    After(graphs::set_copy) => cuGraphExecMemcpyNodeSetParams;
    After(graphs::set_fill) => cuGraphExecMemsetNodeSetParams;
    After(graphs::set_other) =>
        cuGraphExecBatchMemOpNodeSetParams cuGraphExecChildGraphNodeSetParams cuGraphExecNodeSetParams;
    Before(graphs::destroy) => cuGraphExecDestroy;
    After(images::module) => cuModuleLoadData cuModuleLoadDataEx cuModuleLoadFatBinary;
    After(images::module_file) => cuModuleLoad;
    After(images::library) => cuLibraryLoadData;
    After(images::library_file) => cuLibraryLoadFromFile;
    After(handles::module_function) => cuModuleGetFunction;
    After(handles::module_functions) => cuModuleEnumerateFunctions;
    After(handles::library_kernel) => cuLibraryGetKernel;
    After(handles::library_kernels) => cuLibraryEnumerateKernels;
    After(handles::library_module) => cuLibraryGetModule;
    After(handles::kernel_function) => cuKernelGetFunction;
    Before(handles::unload) => cuLibraryUnload cuModuleUnload;

    Writes =>
        cuLaunch cuLaunchGrid cuLaunchGridAsync cuMemBatchDecompressAsync cuMemBatchDecompressAsync_ptsz cuMemcpy2D
        cuMemcpy2DAsync cuMemcpy2DUnaligned cuMemcpy3D cuMemcpy3DAsync cuMemcpyAtoD cuMemcpyDtoD cuMemcpyDtoDAsync
        cuMemcpyHtoD cuMemcpyHtoDAsync cuMemsetD16 cuMemsetD2D16 cuMemsetD2D32 cuMemsetD2D8 cuMemsetD32 cuMemsetD8
        cuEGLApiInit cuMemGetAttribute cuMemGetAttribute_v2 cuFabricCpyBatchAsync cuFabricCpyBatchAsync_ptsz
        cuMemcpy3DWithAttributesAsync cuMemcpy3DWithAttributesAsync_ptsz;

    Gated =>
        cuArray3DCreate cuArray3DCreate_v2 cuArray3DGetDescriptor cuArray3DGetDescriptor_v2 cuArrayCreate
        cuArrayCreate_v2 cuArrayDestroy cuArrayGetDescriptor cuArrayGetDescriptor_v2 cuArrayGetMemoryRequirements
        cuArrayGetPlane cuArrayGetSparseProperties cuCoredumpDeregisterCompleteCallback
        cuCoredumpDeregisterStartCallback cuCoredumpGetAttribute cuCoredumpGetAttributeGlobal
        cuCoredumpRegisterCompleteCallback cuCoredumpRegisterStartCallback cuCoredumpSetAttribute
        cuCoredumpSetAttributeGlobal cuCtxAttach cuCtxFromGreenCtx cuCtxGetApiVersion cuCtxGetCacheConfig
        cuCtxGetDevResource cuCtxGetExecAffinity cuCtxGetFlags cuCtxGetId cuCtxGetLimit cuCtxGetSharedMemConfig
        cuCtxGetStreamPriorityRange cuCtxPopCurrent cuCtxPopCurrent_v2 cuCtxPushCurrent cuCtxPushCurrent_v2
        cuCtxRecordEvent cuCtxResetPersistingL2Cache cuCtxSetCacheConfig cuCtxSetCurrent cuCtxSetFlags cuCtxSetLimit
        cuCtxSetSharedMemConfig cuCtxSynchronize cuCtxSynchronize_v2 cuCtxWaitEvent cuDestroyExternalMemory
        cuDestroyExternalSemaphore cuDevResourceGenerateDesc cuDevSmResourceSplit cuDevSmResourceSplitByCount
        cuDeviceCanAccessPeer cuDeviceComputeCapability cuDeviceGetCliqueCount cuDeviceGetCliqueInfo
        cuDeviceGetDefaultMemPool cuDeviceGetDevResource cuDeviceGetExecAffinitySupport cuDeviceGetFabricClusterUuid
        cuDeviceGetGraphMemAttribute cuDeviceGetHostAtomicCapabilities cuDeviceGetLuid cuDeviceGetMemPool
        cuDeviceGetNvSciSyncAttributes cuDeviceGetP2PAtomicCapabilities cuDeviceGetP2PAttribute cuDeviceGetProperties
        cuDeviceGetTexture1DLinearMaxWidth cuDeviceGraphMemTrim cuDevicePrimaryCtxRetain cuDevicePrimaryCtxSetFlags
        cuDevicePrimaryCtxSetFlags_v2 cuDeviceRegisterAsyncNotification cuDeviceSetGraphMemAttribute cuDeviceSetMemPool
        cuDeviceUnregisterAsyncNotification cuEGLStreamConsumerAcquireFrame cuEGLStreamConsumerConnect
        cuEGLStreamConsumerConnectWithFlags cuEGLStreamConsumerDisconnect cuEGLStreamConsumerReleaseFrame
        cuEGLStreamProducerConnect cuEGLStreamProducerDisconnect cuEGLStreamProducerPresentFrame
        cuEGLStreamProducerReturnFrame cuEventCreate cuEventElapsedTime cuEventElapsedTime_v2 cuEventQuery cuEventRecord
        cuEventRecordWithFlags cuEventRecordWithFlags_ptsz cuEventRecord_ptsz cuEventSynchronize
        cuExternalMemoryGetMappedBuffer cuExternalMemoryGetMappedMipmappedArray cuFlushGPUDirectRDMAWrites
        cuFuncGetAttribute cuFuncGetModule cuFuncGetName cuFuncGetParamCount cuFuncGetParamInfo cuFuncIsLoaded
        cuFuncLoad cuFuncSetAttribute cuFuncSetBlockShape cuFuncSetCacheConfig cuFuncSetSharedMemConfig
        cuFuncSetSharedSize cuGLGetDevices cuGLGetDevices_v2 cuGLInit cuGLMapBufferObject cuGLMapBufferObjectAsync
        cuGLMapBufferObjectAsync_v2 cuGLMapBufferObjectAsync_v2_ptsz cuGLMapBufferObject_v2 cuGLMapBufferObject_v2_ptds
        cuGLRegisterBufferObject cuGLSetBufferObjectMapFlags cuGLUnmapBufferObject cuGLUnmapBufferObjectAsync
        cuGLUnregisterBufferObject cuGraphAddBatchMemOpNode cuGraphAddChildGraphNode cuGraphAddDependencies
        cuGraphAddDependencies_v2 cuGraphAddEmptyNode cuGraphAddEventRecordNode cuGraphAddEventWaitNode
        cuGraphAddExternalSemaphoresSignalNode cuGraphAddExternalSemaphoresWaitNode cuGraphAddHostNode
        cuGraphAddKernelNode cuGraphAddKernelNode_v2 cuGraphAddMemAllocNode cuGraphAddMemFreeNode cuGraphAddMemcpyNode
        cuGraphAddMemsetNode cuGraphAddNode cuGraphAddNode_v2 cuGraphAddNode_v3 cuGraphBatchMemOpNodeGetParams
        cuGraphBatchMemOpNodeSetParams cuGraphChildGraphNodeGetGraph cuGraphClone cuGraphConditionalHandleCreate
        cuGraphCreate cuGraphDebugDotPrint cuGraphDestroy cuGraphDestroyNode cuGraphEventRecordNodeGetEvent
        cuGraphEventRecordNodeSetEvent cuGraphEventWaitNodeGetEvent cuGraphEventWaitNodeSetEvent
        cuGraphExecEventRecordNodeSetEvent cuGraphExecEventWaitNodeSetEvent
        cuGraphExecExternalSemaphoresSignalNodeSetParams cuGraphExecExternalSemaphoresWaitNodeSetParams
        cuGraphExecGetFlags cuGraphExecGetId cuGraphExecHostNodeSetParams cuGraphExternalSemaphoresSignalNodeGetParams
        cuGraphExternalSemaphoresSignalNodeSetParams cuGraphExternalSemaphoresWaitNodeGetParams
        cuGraphExternalSemaphoresWaitNodeSetParams cuGraphGetEdges cuGraphGetEdges_v2 cuGraphGetId cuGraphGetNodes
        cuGraphGetRootNodes cuGraphHostNodeGetParams cuGraphHostNodeSetParams cuGraphKernelNodeCopyAttributes
        cuGraphKernelNodeGetAttribute cuGraphKernelNodeGetParams cuGraphKernelNodeGetParams_v2
        cuGraphKernelNodeSetAttribute cuGraphKernelNodeSetParams cuGraphKernelNodeSetParams_v2
        cuGraphMemAllocNodeGetParams cuGraphMemFreeNodeGetParams cuGraphMemcpyNodeGetParams cuGraphMemcpyNodeSetParams
        cuGraphMemsetNodeGetParams cuGraphMemsetNodeSetParams cuGraphNodeFindInClone cuGraphNodeGetContainingGraph
        cuGraphNodeGetDependencies cuGraphNodeGetDependencies_v2 cuGraphNodeGetDependentNodes
        cuGraphNodeGetDependentNodes_v2 cuGraphNodeGetEnabled cuGraphNodeGetLocalId cuGraphNodeGetParams
        cuGraphNodeGetToolsId cuGraphNodeGetType cuGraphNodeSetEnabled cuGraphNodeSetParams cuGraphNodeSetParams_v2
        cuGraphReleaseUserObject cuGraphRemoveDependencies cuGraphRemoveDependencies_v2 cuGraphRetainUserObject
        cuGraphUpload cuGraphUpload_ptsz cuGraphicsEGLRegisterImage cuGraphicsGLRegisterBuffer cuGraphicsGLRegisterImage
        cuGraphicsMapResources cuGraphicsMapResources_ptsz cuGraphicsResourceGetMappedEglFrame
        cuGraphicsResourceGetMappedMipmappedArray cuGraphicsResourceGetMappedPointer
        cuGraphicsResourceGetMappedPointer_v2 cuGraphicsResourceSetMapFlags cuGraphicsResourceSetMapFlags_v2
        cuGraphicsSubResourceGetMappedArray cuGraphicsUnmapResources cuGraphicsUnmapResources_ptsz
        cuGraphicsUnregisterResource cuGraphicsVDPAURegisterOutputSurface cuGraphicsVDPAURegisterVideoSurface
        cuGreenCtxGetDevResource cuGreenCtxGetId cuGreenCtxRecordEvent cuGreenCtxStreamCreate cuGreenCtxWaitEvent
        cuImportExternalMemory cuImportExternalSemaphore cuKernelGetAttribute cuKernelGetLibrary cuKernelGetName
        cuKernelGetParamCount cuKernelGetParamInfo cuKernelSetAttribute cuKernelSetCacheConfig cuLaunchHostFunc
        cuLaunchHostFunc_ptsz cuLaunchHostFunc_v2 cuLaunchHostFunc_v2_ptsz cuLibraryGetGlobal cuLibraryGetKernelCount
        cuLibraryGetManaged cuLibraryGetUnifiedFunction cuLinkAddData cuLinkAddData_v2 cuLinkAddFile cuLinkAddFile_v2
        cuLinkComplete cuLinkCreate cuLinkCreate_v2 cuLinkDestroy cuLogicalEndpointAddDevice cuLogicalEndpointExport
        cuLogicalEndpointGetLimits cuLogicalEndpointIdRelease cuLogicalEndpointIdReserve cuLogicalEndpointQuery
        cuLogsCurrent cuLogsDumpToFile cuLogsDumpToMemory cuLogsRegisterCallback cuLogsUnregisterCallback
        cuMemAddressFree cuMemAddressReserve cuMemAdvise cuMemAdvise_v2 cuMemAlloc cuMemAllocHost cuMemAllocHost_v2
        cuMemAllocPitch cuMemDiscardAndPrefetchBatchAsync cuMemDiscardAndPrefetchBatchAsync_ptsz cuMemDiscardBatchAsync
        cuMemDiscardBatchAsync_ptsz cuMemFree cuMemFreeHost cuMemGetAccess cuMemGetAddressRange
        cuMemGetAllocationGranularity cuMemGetDefaultMemPool cuMemGetInfo cuMemGetInfo_v2 cuMemGetLocationInfo
        cuMemGetMemPool cuMemHostAlloc cuMemHostGetDevicePointer cuMemHostGetDevicePointer_v2 cuMemHostGetFlags
        cuMemHostRegister cuMemHostRegister_v2 cuMemHostUnregister cuMemMapArrayAsync cuMemMapArrayAsync_ptsz
        cuMemPoolDestroy cuMemPoolExportToShareableHandle cuMemPoolGetAccess cuMemPoolGetAttribute
        cuMemPoolImportFromShareableHandle cuMemPoolImportPointer cuMemPoolSetAccess cuMemPoolSetAttribute
        cuMemPoolTrimTo cuMemPrefetchAsync cuMemPrefetchAsync_ptsz cuMemPrefetchAsync_v2 cuMemPrefetchAsync_v2_ptsz
        cuMemPrefetchBatchAsync cuMemPrefetchBatchAsync_ptsz cuMemRangeGetAttribute cuMemRangeGetAttributes
        cuMemSetMemPool cuMemcpyAtoA cuMemcpyAtoA_v2 cuMemcpyAtoA_v2_ptds cuMemcpyAtoH cuMemcpyAtoHAsync
        cuMemcpyAtoHAsync_v2 cuMemcpyAtoHAsync_v2_ptsz cuMemcpyAtoH_v2 cuMemcpyAtoH_v2_ptds cuMemcpyDtoA cuMemcpyDtoH
        cuMemcpyDtoHAsync cuMemcpyHtoA cuMemcpyHtoAAsync cuMemcpyHtoAAsync_v2 cuMemcpyHtoAAsync_v2_ptsz cuMemcpyHtoA_v2
        cuMemcpyHtoA_v2_ptds cuMipmappedArrayCreate cuMipmappedArrayDestroy cuMipmappedArrayGetLevel
        cuMipmappedArrayGetMemoryRequirements cuMipmappedArrayGetSparseProperties cuModuleGetFunctionCount
        cuModuleGetGlobal cuModuleGetGlobal_v2 cuModuleGetLoadingMode cuModuleGetSurfRef cuModuleGetTexRef
        cuOccupancyAvailableDynamicSMemPerBlock cuOccupancyMaxActiveBlocksPerMultiprocessor
        cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags cuOccupancyMaxActiveClusters
        cuOccupancyMaxPotentialBlockSize cuOccupancyMaxPotentialBlockSizeWithFlags cuOccupancyMaxPotentialClusterSize
        cuParamSetSize cuParamSetTexRef cuParamSetf cuParamSeti cuParamSetv cuProfilerInitialize cuProfilerStart
        cuProfilerStop cuSignalExternalSemaphoresAsync cuSignalExternalSemaphoresAsync_ptsz cuStreamAddCallback
        cuStreamAddCallback_ptsz cuStreamAttachMemAsync cuStreamAttachMemAsync_ptsz cuStreamCopyAttributes
        cuStreamCopyAttributes_ptsz cuStreamCreate cuStreamCreateWithPriority cuStreamGetAttribute
        cuStreamGetAttribute_ptsz cuStreamGetCaptureInfo cuStreamGetCaptureInfo_ptsz cuStreamGetCaptureInfo_v2
        cuStreamGetCaptureInfo_v2_ptsz cuStreamGetCaptureInfo_v3 cuStreamGetCaptureInfo_v3_ptsz cuStreamGetCtx
        cuStreamGetCtx_ptsz cuStreamGetCtx_v2 cuStreamGetCtx_v2_ptsz cuStreamGetDevResource cuStreamGetDevResource_ptsz
        cuStreamGetDevice cuStreamGetDevice_ptsz cuStreamGetFlags cuStreamGetFlags_ptsz cuStreamGetGreenCtx
        cuStreamGetId cuStreamGetId_ptsz cuStreamGetPriority cuStreamGetPriority_ptsz cuStreamIsCapturing
        cuStreamIsCapturing_ptsz cuStreamQuery cuStreamQuery_ptsz cuStreamSetAttribute cuStreamSetAttribute_ptsz
        cuStreamSynchronize cuStreamSynchronize_ptsz cuStreamUpdateCaptureDependencies
        cuStreamUpdateCaptureDependencies_ptsz cuStreamUpdateCaptureDependencies_v2
        cuStreamUpdateCaptureDependencies_v2_ptsz cuStreamWaitEvent cuStreamWaitEvent_ptsz cuStreamWaitValue32
        cuStreamWaitValue32_ptsz cuStreamWaitValue32_v2 cuStreamWaitValue32_v2_ptsz cuStreamWaitValue64
        cuStreamWaitValue64_ptsz cuStreamWaitValue64_v2 cuStreamWaitValue64_v2_ptsz cuSurfObjectCreate
        cuSurfObjectDestroy cuSurfObjectGetResourceDesc cuSurfRefGetArray cuSurfRefSetArray cuTensorMapEncodeIm2col
        cuTensorMapEncodeIm2colWide cuTensorMapEncodeTiled cuTensorMapReplaceAddress cuTensorMapSetAllocationClass
        cuTexObjectCreate cuTexObjectDestroy cuTexObjectGetResourceDesc cuTexObjectGetResourceViewDesc
        cuTexObjectGetTextureDesc cuTexRefCreate cuTexRefDestroy cuTexRefGetAddress cuTexRefGetAddressMode
        cuTexRefGetAddress_v2 cuTexRefGetArray cuTexRefGetBorderColor cuTexRefGetFilterMode cuTexRefGetFlags
        cuTexRefGetFormat cuTexRefGetMaxAnisotropy cuTexRefGetMipmapFilterMode cuTexRefGetMipmapLevelBias
        cuTexRefGetMipmapLevelClamp cuTexRefGetMipmappedArray cuTexRefSetAddress cuTexRefSetAddress2D
        cuTexRefSetAddress2D_v2 cuTexRefSetAddress2D_v3 cuTexRefSetAddressMode cuTexRefSetAddress_v2 cuTexRefSetArray
        cuTexRefSetBorderColor cuTexRefSetFilterMode cuTexRefSetFlags cuTexRefSetFormat cuTexRefSetMaxAnisotropy
        cuTexRefSetMipmapFilterMode cuTexRefSetMipmapLevelBias cuTexRefSetMipmapLevelClamp cuTexRefSetMipmappedArray
        cuUserObjectCreate cuUserObjectRelease cuUserObjectRetain cuVDPAUGetDevice cuWaitExternalSemaphoresAsync
        cuWaitExternalSemaphoresAsync_ptsz;
}
