// Serves an attn-tune bundle on a WebGPU device. This file is part of the bundle, and finds the rest beside itself.
//
// A tensor is { buffer, dtype, shape }, with `offset` and `strides` in elements if it is a view. Options have the names
// and meanings of the Python calls'. A call's promise resolves once its work is queued.

const DLPACK_WEBGPU = 15n;
const { STORAGE, UNIFORM, COPY_SRC, COPY_DST } = globalThis.GPUBufferUsage ?? {};
const NOT_ARGUMENTS = ["causal", "kv_layout", "rope", "max_q_len", "max_kv_len"];

async function fetched(name) {
  const response = await fetch(new URL(name, import.meta.url));
  if (!response.ok) throw new Error(`attn-tune: ${response.url} gave status ${response.status}`);
  return response;
}

/** Takes the fastest table that the device can run: request "subgroups" and the adapter's limits to get the first. */
export async function load(device) {
  const dispatch = await (await fetched("dispatch.json")).json();
  const lanes = device.features.has("subgroups") ? (device.adapterInfo?.subgroupMinSize ?? 4) : 1;
  const bytes = device.limits.maxComputeWorkgroupStorageSize;
  return new Bundle(
    device,
    dispatch,
    dispatch.tables.find((x) => x.lanes <= lanes && x.shared_bytes <= bytes),
  );
}

class Bundle {
  #device;
  #dispatch;
  #table;
  #programs = new Map();
  #buffers = new Map();

  constructor(device, dispatch, table) {
    [this.#device, this.#dispatch, this.#table] = [device, dispatch, table];
  }

  /** Whether the kernels use subgroups. */
  get subgroups() {
    return this.#table.lanes > 1;
  }

  /** Compiles every kernel now, rather than on its first use. */
  async warmup() {
    await Promise.all(this.#table.rows.map((row) => this.#program(row.kernel)));
  }

  attention(q, k, v, out, options = {}) {
    return this.#attend("dense", { ...options, q, k, v, out });
  }

  varlenAttention(q, k, v, q_indptr, kv_indptr, out, options = {}) {
    return this.#attend("ragged", { ...options, q, k, v, q_indptr, kv_indptr, out });
  }

  pagedAttention(q, k, v, page_table, kv_lens, out, options = {}) {
    return this.#attend("paged", { ...options, q, k, v, page_table, kv_lens, out });
  }

  async appendKv(k, v, k_pages, v_pages, slots, options = {}) {
    const page_kv_layout = options.kv_layout ?? "NHD";
    const [row] = this.#rows({
      program: "Scatter",
      dtype: k.dtype,
      kv_heads: k.shape[1],
      head_dim: k.shape[2],
      v_dim: v.shape[2],
      page_dtype: k_pages.dtype,
      page_kv_layout,
      page_size: k_pages.shape[page_kv_layout === "HND" ? 2 : 1],
    });
    return this.#run(row, { ...options, k, v, k_pages, v_pages, slots });
  }

  /** `outs` and `lses` are stacked on a first axis. */
  async mergeStates(outs, lses, out, lse) {
    const [row] = this.#rows({
      program: "MergeStates",
      dtype: out.dtype,
      dim: out.shape.at(-1),
      rank: lse.shape.length,
    });
    return this.#run(row, { outs, lses, out, lse });
  }

  async #attend(layout, given) {
    const { q, k, v, rope } = given,
      has = (name) => given[name] != null;
    const kv_layout = given.kv_layout ?? "NHD",
      paged = layout === "paged",
      head_dim = q.shape.at(-1);
    const decode = layout === "dense" ? q.shape[1] === 1 : paged && !has("q_indptr");
    const spec = {
      program: "Attention",
      q_heads: q.shape.at(-2),
      kv_heads: k.shape.at(kv_layout === "HND" ? 1 : -2),
      head_dim,
      v_dim: v.shape.at(-1),
      dtype: q.dtype,
      kv_dtype: k.dtype,
      layout,
      kv_layout,
      page_size: paged ? k.shape[kv_layout === "HND" ? 2 : 1] : 1,
      page_list: has("page_indptr") ? "csr" : "table",
      decode,
      causal: decode || Boolean(given.causal),
      window: has("window"),
      sink_tokens: has("window") && given.sink_tokens > 0,
      sinks: has("sinks"),
      softcap: has("softcap"),
      alibi: has("alibi_slopes"),
      mask: given.mask?.dtype ?? null,
      rope_interleaved: Boolean(rope?.interleaved),
      rotary_dim: rope ? (rope.frequencies ? 2 * rope.frequencies.length : (rope.rotary_dim ?? head_dim)) : 0,
      v_in_k: v.shape.at(-1) < head_dim && v.buffer === k.buffer && (v.offset ?? 0) === (k.offset ?? 0),
    };
    const here = this.#position(spec, given);
    const distance = ({ position }) =>
      position.reduce((sum, x, i) => sum + (i ? 1 : this.#dispatch.rows_weight) * Math.abs(x - here[i]), 0);
    const row = this.#rows(spec).reduce((best, other) => (distance(other) < distance(best) ? other : best));
    const [partials, counters] = ["float32", "int32"].map((dtype, i) => ({
      buffer: this.#buffer(dtype, 4 * row.scratch[i]),
      dtype,
      shape: [row.scratch[i]],
    }));
    const rotation = rope && { rope_turns: this.#turns(rope, spec.rotary_dim), rope_factor: rope.factor ?? 1 };
    const { sink_tokens, scale, ...rest } = given;
    const sinks = spec.sink_tokens && { sink_tokens };
    return this.#run(row, {
      ...rest,
      ...sinks,
      ...rotation,
      ...row.knobs,
      scale: scale ?? head_dim ** -0.5,
      partials,
      counters,
    });
  }

  /** In doublings: the rows of a sequence, the rows of the call, the keys of a sequence, and the unevenness. */
  #position({ layout, q_heads, kv_heads, page_size, page_list, decode }, given) {
    const { q, k, page_table } = given,
      dense = layout === "dense";
    const batch = Math.max(
      dense ? q.shape[0] : layout === "paged" ? given.kv_lens.shape[0] : given.q_indptr.shape[0] - 1,
      1,
    );
    const queries = dense ? q.shape[0] * q.shape[1] : q.shape[0];
    const listed = page_table && Math.floor(page_table.shape.at(-1) / (page_list === "csr" ? batch : 1));
    const capacity = dense ? k.shape[1] : page_table ? listed * page_size : Math.floor(k.shape[0] / batch);
    const each = queries % batch ? given.max_q_len || queries - batch + 1 : queries / batch;
    const rows = Math.min((q_heads / kv_heads) * (decode ? 1 : Math.max(each, 1)), this.#dispatch.long_rows);
    const keys = Math.min(capacity, given.max_kv_len || capacity, given.window ?? capacity);
    const unevenness = decode ? 1 : Math.max(each / Math.max(queries / batch, 1), 1);
    return [rows, Math.max(queries, 1) * q_heads, Math.max(keys, 1), unevenness].map(Math.log2);
  }

  #rows(spec) {
    const rows = this.#table.rows.filter((row) => Object.entries(spec).every(([name, x]) => row.spec[name] === x));
    if (rows.length) return rows;
    throw new RangeError(`attn-tune: the bundle has no kernel for ${JSON.stringify(spec)}; export one that has`);
  }

  /** Kept for the next call of the same purpose. The queue runs calls in order, so they can share it. */
  #buffer(purpose, bytes = 0) {
    const size = Math.max(Math.ceil(bytes / 16), 1) * 16;
    if (!(this.#buffers.get(purpose)?.size >= size)) {
      this.#buffers.set(purpose, this.#device.createBuffer({ size, usage: STORAGE | COPY_SRC | COPY_DST }));
    }
    return this.#buffers.get(purpose);
  }

  /** Each pair's frequency in turns per position, as a 64-bit binary fraction. */
  #turns({ base = 10000, frequencies }, width) {
    const purpose = `rope ${width} ${frequencies ?? base}`;
    if (!this.#buffers.has(purpose)) {
      const radians = frequencies ?? Array.from({ length: width / 2 }, (_, i) => base ** ((-2 * i) / width));
      const turns = BigUint64Array.from(radians, (x) => BigInt(Math.trunc((x / (2 * Math.PI)) * 2 ** 64)));
      this.#device.queue.writeBuffer(this.#buffer(purpose, turns.byteLength), 0, turns);
    }
    return { buffer: this.#buffers.get(purpose), dtype: "int32", shape: [width] };
  }

  #program(symbol) {
    const compile = async () => {
      const program = await import(new URL(`kernels/${symbol}.js`, import.meta.url));
      const pipelines = await Promise.all(
        Object.entries(program.kernels).map(async ([name, parameters]) => {
          const types = parameters
            .filter((x) => x.endsWith("buffer"))
            .map((x) => (x === "buffer" ? "read-only-storage" : "storage"));
          const entries = [...types, "uniform"].map((type, binding) => ({
            binding,
            visibility: GPUShaderStage.COMPUTE,
            buffer: { type },
          }));
          const layout = this.#device.createBindGroupLayout({ entries });
          const module = this.#device.createShaderModule({
            code: await (await fetched(`kernels/${name}.wgsl`)).text(),
          });
          const pipeline = await this.#device.createComputePipelineAsync({
            layout: this.#device.createPipelineLayout({ bindGroupLayouts: [layout] }),
            compute: { module, entryPoint: name },
          });
          return [name, { types, layout, pipeline }];
        }),
      );
      return { ...program, pipelines: Object.fromEntries(pipelines) };
    };
    const forget = (error) => {
      this.#programs.delete(symbol);
      throw error;
    };
    if (!this.#programs.has(symbol)) this.#programs.set(symbol, compile().catch(forget));
    return this.#programs.get(symbol);
  }

  async #run(row, given) {
    const program = await this.#program(row.kernel);
    const values = { units: this.#table.units, k_scale: 1, v_scale: 1 };
    for (const [option, value] of Object.entries(given)) {
      if (value == null || NOT_ARGUMENTS.includes(option)) continue;
      const name = option.endsWith("_scale") && value.buffer ? `${option}s` : option;
      if (!program.tensors.includes(name) && !(name in program.numbers)) {
        throw new RangeError(`attn-tune: ${option} is no option of this call`);
      }
      values[name] = value;
    }
    const numbers = Object.entries(program.numbers).map(([name, dtype]) => {
      const value = values[name],
        whole = dtype !== "float32";
      if (whole ? value === (value | 0) : Number.isFinite(Math.fround(value)) && (name === "scale" || value > 0)) {
        return whole ? BigInt(value) : Math.fround(value);
      }
      throw new RangeError(
        `attn-tune: ${name} is ${value}; it must be ${whole ? "an int32" : "a float32 in its range"}`,
      );
    });
    const call = new Call(this.#device, this.#dispatch, program.pipelines, (...need) => this.#buffer(...need));
    this.#device.pushErrorScope("validation");
    let scope;
    try {
      program.default(
        call,
        ...program.tensors.map((name) => values[name] && call.tensor(name, values[name])),
        ...numbers,
      );
    } finally {
      scope = this.#device.popErrorScope();
    }
    const error = await scope;
    if (error) throw new Error(`attn-tune: ${error.message}`);
  }
}

/** What a kernel's host code calls. It knows a tensor by an address: the tensor's number, then an offset in bytes. */
class Call {
  #tensors = [];
  #gathered = [];
  #gatheredBytes = 0;

  constructor(device, dispatch, pipelines, spare) {
    Object.assign(this, { device, dispatch, pipelines, spare, offsetBits: BigInt(dispatch.offset_bits) });
  }

  /** As a DLTensor's fields. Views of one buffer share the number in their addresses, so that overlaps show. */
  tensor(name, { buffer, dtype, shape, strides, offset = 0 }) {
    if (!(buffer instanceof GPUBuffer && dtype in this.dispatch.dtypes && shape)) {
      throw new TypeError(
        `attn-tune: ${name} must have a GPUBuffer, a shape, and a dtype of ${Object.keys(this.dispatch.dtypes)}`,
      );
    }
    const [code, size] = this.dispatch.dtypes[dtype];
    strides ??= shape.map((_, axis) => shape.slice(axis + 1).reduce((a, b) => a * b, 1));
    const reach = (side) => shape.reduce((sum, extent, axis) => sum + side((extent - 1) * strides[axis], 0), offset);
    const [start, end] = shape.includes(0) ? [0, 0] : [reach(Math.min) * size, (reach(Math.max) + 1) * size];
    if (!(start >= 0 && end <= buffer.size)) {
      throw new RangeError(`attn-tune: ${name} takes bytes ${start} to ${end} of a buffer of ${buffer.size}`);
    }
    const first = this.#tensors.findIndex((x) => x.buffer === buffer);
    const number = this.dispatch.gathered + 1 + (first < 0 ? this.#tensors.length : first);
    const address = (BigInt(number) << this.offsetBits) + BigInt(offset * size);
    this.#tensors.push({ name, buffer, address, offset: offset * size, start, end });
    const numbers = [shape.length, code, 8 * size, 1, 0, 0].map(BigInt);
    return [null, address, shape.map(BigInt), strides.map(BigInt), ...numbers, DLPACK_WEBGPU];
  }

  gather(address) {
    if (!address) return -1n;
    const views = this.#tensors.filter((x) => x.address === address);
    const start = Math.min(...views.map((x) => x.start)) & ~15,
      end = Math.ceil(Math.max(...views.map((x) => x.end)) / 4) * 4;
    const [{ name, buffer, offset }] = views,
      at = this.#gatheredBytes;
    if (!(buffer.usage & COPY_SRC)) throw new RangeError(`attn-tune: the buffer of ${name} needs the usage COPY_SRC`);
    this.#gathered.push([buffer, start, at, end - start]);
    this.#gatheredBytes += Math.ceil((end - start) / 16) * 16;
    return BigInt(Math.max(at + offset - start, 0));
  }

  launch(name, ...given) {
    const { device } = this,
      { types, layout, pipeline } = this.pipelines[name],
      encoder = device.createCommandEncoder();
    const buffers = given.slice(0, types.length).map((address, binding) => {
      if (!address) return this.spare(binding);
      if (Number(address >> this.offsetBits) !== this.dispatch.gathered) return this.#find(address).buffer;
      const buffer = this.spare("gathered", this.#gatheredBytes);
      for (const [source, start, at, size] of this.#gathered)
        encoder.copyBufferToBuffer(source, start, buffer, at, size);
      [this.#gathered, this.#gatheredBytes] = [[], 0];
      return buffer;
    });
    buffers.forEach((buffer, binding) => {
      if (types[binding] === "storage" && buffers.some((other, i) => other === buffer && i !== binding)) {
        throw new RangeError(
          `attn-tune: ${this.#find(given[binding]).name} is written, so WebGPU needs it in a buffer of its own`,
        );
      }
    });
    const blocks = given.at(-2),
      numbers = [...given.slice(types.length, -2), blocks - 1n];
    const words = new DataView(new ArrayBuffer(Math.ceil(numbers.length / 4) * 16));
    numbers.forEach((x, i) =>
      typeof x === "bigint"
        ? words.setInt32(4 * i, Number(BigInt.asIntN(32, x)), true)
        : words.setFloat32(4 * i, x, true),
    );
    const uniform = device.createBuffer({ size: words.byteLength, usage: UNIFORM | COPY_DST });
    device.queue.writeBuffer(uniform, 0, words.buffer);
    const entries = [...buffers, uniform].map((buffer, binding) => ({ binding, resource: { buffer } }));
    const pass = encoder.beginComputePass();
    pass.setPipeline(pipeline);
    pass.setBindGroup(0, device.createBindGroup({ layout, entries }));
    pass.dispatchWorkgroups(Number(blocks));
    pass.end();
    device.queue.submit([encoder.finish()]); // each on its own: a driver's watchdog times a whole submission
    uniform.destroy();
  }

  #find(address) {
    return this.#tensors.find((x) => x.address === address);
  }
}
