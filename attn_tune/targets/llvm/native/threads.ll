; Runs a kernel's parallel loops. It is linked into every CPU kernel, and is LLVM IR because TIR has neither calls
; through pointers nor atomics for a CPU.

; The fields of Lender in threads.py. TVM FFI's loader sets the pointer, to a word that may hold a lender's address.
; Without that loader it stays null.
%attn_tune.lender = type { ptr, ptr, ptr, ptr, i32 }
@attn_tune_lender = linkonce global ptr null
@attn_tune.launcher = private constant ptr @attn_tune.launch

; TVM's own TVMParallelGroupEnv, and a loop's body with its closure, its lender and a count of finished shares.
%attn_tune.team = type { ptr, i32 }
%attn_tune.job = type { ptr, ptr, ptr, i32 }
declare i32 @sched_yield()

define private ptr @attn_tune.current_lender() {
entry:
  %word = load ptr, ptr @attn_tune_lender
  %absent = icmp eq ptr %word, null
  br i1 %absent, label %none, label %read
read:
  %lender = load atomic ptr, ptr %word acquire, align 8
  ret ptr %lender
none:
  ret ptr null
}

define private i32 @attn_tune.lent_count(ptr %lender) {
entry:
  %fields = load %attn_tune.lender, ptr %lender
  %count = extractvalue %attn_tune.lender %fields, 3
  %absent = icmp eq ptr %count, null
  br i1 %absent, label %fixed, label %ask
ask:
  %answer = call i32 %count()
  ret i32 %answer
fixed:
  %threads = extractvalue %attn_tune.lender %fields, 4
  ret i32 %threads
}

define private i32 @attn_tune_thread_count(i32 %own) {
entry:
  %lender = call ptr @attn_tune.current_lender()
  %absent = icmp eq ptr %lender, null
  br i1 %absent, label %pool, label %lent
lent:
  %threads = call i32 @attn_tune.lent_count(ptr %lender)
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
; The caller waits for the others here, since at OpenMP's barrier it might sleep, and be slow to wake.
define private void @attn_tune.run_lent_share(ptr %job) {
entry:
  %value = load %attn_tune.job, ptr %job
  %body = extractvalue %attn_tune.job %value, 0
  %closure = extractvalue %attn_tune.job %value, 1
  %lender = extractvalue %attn_tune.job %value, 2
  %fields = load %attn_tune.lender, ptr %lender
  %number = extractvalue %attn_tune.lender %fields, 1
  %size = extractvalue %attn_tune.lender %fields, 2
  %thread = call i32 %number()
  %threads = call i32 %size()
  %status = call i32 @attn_tune.run_share(ptr %body, ptr %closure, i32 %thread, i32 %threads)
  %finished = getelementptr %attn_tune.job, ptr %job, i32 0, i32 3
  %earlier = atomicrmw add ptr %finished, i32 1 monotonic
  %helper = icmp ne i32 %thread, 0
  br i1 %helper, label %done, label %look
look:
  %shares = load atomic i32, ptr %finished monotonic, align 4
  %all = icmp eq i32 %shares, %threads
  br i1 %all, label %done, label %wait
wait:
  %yielded = call i32 @sched_yield()
  br label %look
done:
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
  %lender = call ptr @attn_tune.current_lender()
  %absent = icmp eq ptr %lender, null
  br i1 %absent, label %pool, label %lent
lent:
  %threads = call i32 @attn_tune.lent_count(ptr %lender)
  %parallel = load ptr, ptr %lender
  %with_body = insertvalue %attn_tune.job zeroinitializer, ptr %body, 0
  %with_closure = insertvalue %attn_tune.job %with_body, ptr %closure, 1
  %value = insertvalue %attn_tune.job %with_closure, ptr %lender, 2
  store %attn_tune.job %value, ptr %job
  call void %parallel(ptr @attn_tune.run_lent_share, ptr %job, i32 %threads, i32 0)
  ret i32 0
pool:
  %launch = load ptr, ptr @__TVMBackendParallelLaunch
  %status = call i32 %launch(ptr %body, ptr %closure, i32 %tasks)
  ret i32 %status
}
