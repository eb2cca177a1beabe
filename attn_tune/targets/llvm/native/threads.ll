; Runs a kernel's parallel loops. It is linked into every CPU kernel, and is LLVM IR because TIR has neither calls
; through pointers nor atomics for a CPU.

; The fields of Lender in threads.py. TVM FFI's loader sets the pointer; without one it stays null.
%attn_tune.lender = type { ptr, ptr, ptr, ptr }
@attn_tune_lender = linkonce global ptr null
@attn_tune.launcher = private constant ptr @attn_tune.launch

; TVM's own TVMParallelGroupEnv, and a loop's body with its closure.
%attn_tune.team = type { ptr, i32 }
%attn_tune.job = type { ptr, ptr }

define private ptr @attn_tune.lent(i32 %field) {
entry:
  %lender = load ptr, ptr @attn_tune_lender
  %absent = icmp eq ptr %lender, null
  br i1 %absent, label %none, label %read
read:
  %address = getelementptr ptr, ptr %lender, i32 %field
  %function = load atomic ptr, ptr %address acquire, align 8
  ret ptr %function
none:
  ret ptr null
}

define private i32 @attn_tune_thread_count(i32 %own) {
entry:
  %count = call ptr @attn_tune.lent(i32 0)
  %absent = icmp eq ptr %count, null
  br i1 %absent, label %pool, label %lent
lent:
  %threads = call i32 %count()
  ret i32 %threads
pool:
  ret i32 %own
}

define private i32 @attn_tune_draw(ptr %counter) {
  %ticket = atomicrmw add ptr %counter, i32 1 monotonic
  ret i32 %ticket
}

define private i32 @attn_tune.run_share(ptr %body, ptr %closure, i32 %thread, i32 %threads) {
  %team = alloca %attn_tune.team
  %value = insertvalue %attn_tune.team zeroinitializer, i32 %threads, 1
  store %attn_tune.team %value, ptr %team
  %status = call i32 %body(i32 %thread, ptr %team, ptr %closure)
  ret i32 %status
}

; No loop's body can fail: kernels note a bad index in memory.
define private void @attn_tune.run_lent_share(ptr %job) {
  %value = load %attn_tune.job, ptr %job
  %body = extractvalue %attn_tune.job %value, 0
  %closure = extractvalue %attn_tune.job %value, 1
  %number = call ptr @attn_tune.lent(i32 2)
  %size = call ptr @attn_tune.lent(i32 3)
  %thread = call i32 %number()
  %threads = call i32 %size()
  %status = call i32 @attn_tune.run_share(ptr %body, ptr %closure, i32 %thread, i32 %threads)
  ret void
}

; Stands in for TVMBackendParallelLaunch. A closure starts with the loop's length, and one turn wakes no thread.
define private i32 @attn_tune.launch(ptr %body, ptr %closure, i32 %tasks) {
entry:
  %job = alloca %attn_tune.job
  %turns = load i32, ptr %closure
  %single = icmp eq i32 %turns, 1
  br i1 %single, label %alone, label %together
alone:
  %own_status = call i32 @attn_tune.run_share(ptr %body, ptr %closure, i32 0, i32 1)
  ret i32 %own_status
together:
  %count = call ptr @attn_tune.lent(i32 0)
  %absent = icmp eq ptr %count, null
  br i1 %absent, label %pool, label %lent
lent:
  %threads = call i32 %count()
  %parallel = call ptr @attn_tune.lent(i32 1)
  %started = insertvalue %attn_tune.job poison, ptr %body, 0
  %value = insertvalue %attn_tune.job %started, ptr %closure, 1
  store %attn_tune.job %value, ptr %job
  call void %parallel(ptr @attn_tune.run_lent_share, ptr %job, i32 %threads, i32 0)
  ret i32 0
pool:
  %launch = load ptr, ptr @__TVMBackendParallelLaunch
  %status = call i32 %launch(ptr %body, ptr %closure, i32 %tasks)
  ret i32 %status
}
