/* gpuferry: copies between pageable memory and an NVIDIA GPU at PCIe speed.
 * Any thread may call it, with a CUDA context current. scripts/build-header generates this file. */

#ifndef GPUFERRY_H
#define GPUFERRY_H

#include <stddef.h>

/**
 * How a call ended. Later releases may add codes.
 */
typedef enum gpuferry_status {
  /**
   * The call did what it was asked.
   */
  GPUFERRY_SUCCESS = 0,
  /**
   * A pointer, a pitch or a size is wrong, or no CUDA context is current on this thread.
   */
  GPUFERRY_ERROR_INVALID_ARGUMENT = 1,
  /**
   * The NVIDIA driver is missing or too old.
   */
  GPUFERRY_ERROR_NO_GPU = 2,
  /**
   * A graph is being captured on the stream, or on one that the legacy default stream waits for.
   */
  GPUFERRY_ERROR_STREAM_CAPTURED = 3,
  /**
   * A kernel has faulted, or the context has ended.
   */
  GPUFERRY_ERROR_DEVICE_LOST = 4,
  /**
   * This process was forked from one that had called gpuferry on a GPU.
   */
  GPUFERRY_ERROR_FORKED = 5,
  /**
   * The driver refused for another reason.
   */
  GPUFERRY_ERROR_DRIVER = 6,
  /**
   * gpuferry has a bug. Please report the message.
   */
  GPUFERRY_ERROR_INTERNAL = 7,
} gpuferry_status;

/**
 * What `cudaStream_t` and `CUstream` point to.
 */
typedef struct CUstream_st CUstream_st;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Copies `bytes` bytes after the stream's earlier work, and returns once they have arrived.
 *
 * Either side may be pageable, pinned or device memory, as with `cudaMemcpyDefault`. The two must
 * not overlap. A null stream is the legacy default stream.
 */
enum gpuferry_status gpuferry_memcpy(void *dst,
                                     const void *src,
                                     size_t bytes,
                                     struct CUstream_st *stream);

/**
 * The same for `height` rows of `width` bytes. A pitch is the bytes from one row to the next.
 */
enum gpuferry_status gpuferry_memcpy_2d(void *dst,
                                        size_t dst_pitch,
                                        const void *src,
                                        size_t src_pitch,
                                        size_t width,
                                        size_t height,
                                        struct CUstream_st *stream);

/**
 * The same for `depth` layers of such rows. `dst_height` and `src_height` are the rows from one layer
 * to the next. To copy a box within a volume, pass the address of its first byte.
 */
enum gpuferry_status gpuferry_memcpy_3d(void *dst,
                                        size_t dst_pitch,
                                        size_t dst_height,
                                        const void *src,
                                        size_t src_pitch,
                                        size_t src_height,
                                        size_t width,
                                        size_t height,
                                        size_t depth,
                                        struct CUstream_st *stream);

/**
 * Frees the pinned memory and the streams that gpuferry keeps in this thread's context. Call it before
 * `cuCtxDestroy`, or they stay until the process ends. It may wait for the whole GPU.
 */
enum gpuferry_status gpuferry_trim(void);

/**
 * Says why this thread's last failed call failed, and what to do. It is empty if none has. The text is
 * valid until another call fails on this thread.
 */
const char *gpuferry_last_error(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* GPUFERRY_H */
