//! The ops as models call them. Shapes and types are checked here, once for every form: a kernel that was handed a
//! wrong one would read outside its buffers. [`crate::backend::Backend`] says what each op computes.

use std::rc::Rc;

use tailrace_mlx::{Array, Dtype};

use crate::{
    AroundNorm, Attention, Batch, CachelessAttention, Conv, Experts, Form, Fused, GatedDelta, HiddenStates, Linear,
    Matrix, Norm, Ops, Pointwise, Projections, Router, Routing, SamplingParams, SelectiveScan, Ssm, Token, Waves,
    uncommitted::RecurrentOp,
};

impl Ops {
    /// Runs `forward` and starts its work on the device. Ops that take a batch may only be called inside it.
    pub fn step(&self, batch: &mut Batch<'_>, mut forward: impl FnMut(&mut Batch<'_>) -> HiddenStates) -> HiddenStates {
        let mut next_row = 0;
        for sequence in &batch.sequences {
            assert!(sequence.rows.start == next_row && !sequence.rows.is_empty(), "sequences must tile the batch");
            next_row = sequence.rows.end;
        }
        assert_eq!(next_row, batch.token_count(), "each token needs a position");
        batch.cache.admit(&batch.sequences);
        if let Some(vocab_size) = batch.cache.replayed_vocab_size.get().filter(|_| batch.allow_cuda_graph) {
            expect_tokens(batch, vocab_size);
        }
        // A replay would call no op, and so leave no trace.
        batch.allow_cuda_graph &= !self.trace.is_on();
        // Nor would it know which tokens see each other.
        batch.allow_cuda_graph &= batch.sequences.iter().all(|sequence| sequence.images.is_empty());
        if let Some(tap) = &*self.router_tap.borrow() {
            batch.allow_cuda_graph = false;
            tap.start_step();
        }
        let mut recorded = |batch: &mut Batch<'_>| {
            let output = self.trace.timed(|times| &mut times.forward, || forward(batch));
            self.record_commit(batch);
            if self.trace.is_on() {
                self.trace.record_stock(batch.cache.arrays().into_iter().chain([output.backing().0]));
            }
            output
        };
        self.trace.timed(|times| &mut times.steps, || self.backend.step(batch, &mut recorded))
    }

    pub fn embed(&self, table: &Matrix, scale: f32, batch: &Batch<'_>) -> HiddenStates {
        expect_tokens(batch, table.rows());
        if batch.allow_cuda_graph {
            batch.cache.replayed_vocab_size.set(Some(table.rows()));
        }
        self.run("embed", &[], || self.backend.embed(table, scale, batch))
    }

    pub fn select_rows(&self, x: &HiddenStates, rows: &[usize]) -> HiddenStates {
        assert!(rows.iter().all(|&row| row < x.count()), "select_rows: {rows:?} are outside {x:?}");
        let mut selected = self.run("select_rows", &[Some(x)], || self.backend.select_rows(x, rows));
        selected.adapters = x.adapters.as_ref().map(|adapters| Rc::new(adapters.select(rows)));
        selected
    }

    pub fn concatenate(&self, parts: &[&HiddenStates]) -> HiddenStates {
        parts.iter().for_each(|part| self.expect("concatenate", part, parts[0].count(), part.width()));
        let inputs: Vec<_> = parts.iter().copied().map(Some).collect();
        self.run("concatenate", &inputs, || self.backend.concatenate(parts))
    }

    pub fn norm(&self, x: &HiddenStates, norm: &Norm, around: AroundNorm<'_>) -> HiddenStates {
        let inputs = [Some(x), around.gate_before, around.gate_after, around.residual];
        inputs.iter().flatten().for_each(|input| self.expect("norm", input, x.count(), x.width()));
        expect_norm("norm", norm, x.width());
        self.run("norm", &inputs, || self.backend.norm(x, norm, around))
    }

    pub fn linear(&self, x: &HiddenStates, linear: &Linear, fused: Fused<'_>) -> HiddenStates {
        self.expect_linear(x, linear, fused.norm);
        assert!(!fused.gated || fused.activation.is_some() && linear.outputs().is_multiple_of(2), "linear: no gate");
        if let Some(gate) = fused.gate {
            expect_as("linear", gate, x.count(), 1, Dtype::F32);
        }
        if let Some(residual) = fused.residual {
            self.expect("linear", residual, x.count(), fused.output_width(linear));
        }
        self.run("linear", &[Some(x), fused.gate, fused.residual], || self.backend.linear(x, linear, fused))
    }

    /// `norm` of `x`, and then `linear` of that in f32, as a router needs.
    pub fn norm_and_logits(&self, x: &HiddenStates, norm: &Norm, linear: &Linear) -> [HiddenStates; 2] {
        self.expect_linear(x, linear, Some(norm));
        if let Some(mut both) = self.backend.norm_and_logits(x, norm, linear) {
            self.record("norm_and_logits", &[x.backing().0], both[0].backing().0);
            both.iter_mut().for_each(|output| output.adapters.clone_from(&x.adapters));
            return both;
        }
        let normed = self.norm(x, norm, AroundNorm::default());
        let logits = self.linear(&normed, linear, Fused { f32_output: true, ..Fused::default() });
        [normed, logits]
    }

    fn expect_linear(&self, x: &HiddenStates, linear: &Linear, norm: Option<&Norm>) {
        for part in &linear.parts {
            self.expect("linear", x, x.count(), part.columns());
        }
        assert!(linear.bias.as_ref().is_none_or(|bias| bias.size() == linear.outputs()), "linear: wrong bias");
        linear.lora.check(x, [1, linear.outputs(), linear.inputs()]);
        if let Some(norm) = norm {
            assert!(norm.span == x.width() && norm.weight.size() == norm.span, "linear: {norm:?} does not fit {x:?}");
        }
    }

    pub fn pointwise(&self, x: &HiddenStates, function: Pointwise<'_>) -> HiddenStates {
        assert!([Dtype::F32, self.activation_dtype()].contains(&x.dtype()), "pointwise: cannot take {x:?}");
        let factors = if let Pointwise::Multiply(factors) = function { Some(factors) } else { None };
        if let Some(factors) = factors.filter(|factors| (factors.width(), factors.dtype()) != (1, Dtype::F32)) {
            expect_as("pointwise", factors, x.count(), x.width(), x.dtype());
        }
        assert!(factors.is_none_or(|factors| factors.count() == x.count()), "pointwise: each token needs a factor");
        self.run("pointwise", &[Some(x), factors], || self.backend.pointwise(x, function))
    }

    pub fn linear_by_head(&self, x: &HiddenStates, stack: &Matrix) -> HiddenStates {
        let head_width = (x.width() / stack.count()).max(stack.columns());
        self.expect("linear_by_head", x, x.count(), stack.count() * head_width);
        self.run("linear_by_head", &[Some(x)], || self.backend.linear_by_head(x, stack))
    }

    pub fn attend(
        &self,
        inputs: Projections<'_>,
        spec: &Attention,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        self.expect_attention(inputs, spec, batch, layer);
        let all = [Some(inputs.queries), Some(inputs.keys), inputs.values, inputs.gate];
        self.run("attend", &all, || self.backend.attend(inputs, spec, batch, layer))
    }

    pub(crate) fn expect_attention(&self, inputs: Projections<'_>, spec: &Attention, batch: &Batch<'_>, layer: usize) {
        let Attention { heads, kv_heads, key_dim, value_dim, .. } = *spec;
        let all = [Some(inputs.queries), Some(inputs.keys), inputs.values, inputs.gate];
        let widths = [heads * key_dim, kv_heads * key_dim, kv_heads * value_dim, heads * value_dim];
        for (input, width) in all.iter().zip(widths).filter_map(|(input, width)| Some(((*input)?, width))) {
            self.expect("attend", input, batch.token_count(), width);
        }
        for sequence in &batch.sequences {
            for image in sequence.bidirectional(spec) {
                let is_inside = sequence.kv_len <= image.start && image.end <= sequence.end();
                assert!(is_inside, "attend: an image reaches past its chunk");
                assert!(spec.causal, "attend: a mask for images needs causal attention");
            }
        }
        assert!(spec.window != Some(0), "attend: the window is empty");
        assert!(!spec.chunked || spec.causal && spec.window.is_some(), "attend: chunks need a causal window");
        let has_floats = |array: &Option<Array>, count| {
            array.as_ref().is_none_or(|array| array.size() == count && array.dtype() == Dtype::F32)
        };
        assert!(has_floats(&spec.sinks, heads), "attend: each head needs a sink in f32");
        let has_frequencies = spec.rope.as_ref().is_none_or(|rope| has_floats(&rope.short_frequencies, rope.pairs()));
        assert!(has_frequencies, "attend: each pair needs a short frequency in f32");
        assert!(heads.is_multiple_of(kv_heads), "attend: {heads} heads cannot share {kv_heads} key heads");
        assert!(spec.latent == inputs.values.is_none() && (!spec.latent || value_dim <= key_dim), "attend: no values");
        assert!(spec.rope.as_ref().is_none_or(|rope| rope.first + 2 * rope.pairs() <= key_dim), "attend: wide rope");
        for (norm, heads) in [(&spec.query_norm, heads), (&spec.key_norm, kv_heads)] {
            if let Some(norm) = norm {
                assert!(norm.span <= key_dim, "attend: {norm:?} is wider than a head");
                expect_norm("attend", norm, heads * norm.span);
            }
        }
        batch.cache.expect_attention(layer, spec);
    }

    pub fn attend_cacheless(
        &self,
        inputs: [&HiddenStates; 3],
        spec: &CachelessAttention,
        batch: &Batch<'_>,
    ) -> HiddenStates {
        let width = inputs[0].width().next_multiple_of(spec.heads);
        inputs.iter().for_each(|input| self.expect("attend_cacheless", input, batch.token_count(), width));
        let fits =
            |bias: &Array| bias.dtype() == Dtype::F32 && bias.dim(0) == spec.heads && !bias.dim(1).is_multiple_of(2);
        assert!(spec.relative_bias.as_ref().is_none_or(fits), "attend_cacheless: each head needs a centred bias");
        self.run("attend_cacheless", &inputs.map(Some), || self.backend.attend_cacheless(inputs, spec, batch))
    }

    pub fn conv(&self, x: &HiddenStates, conv: &Conv, batch: &mut Batch<'_>, layer: usize) -> HiddenStates {
        self.expect("conv", x, batch.token_count(), conv.channels() * if conv.is_gated { 3 } else { 1 });
        batch.cache.expect_conv(layer, [conv.taps() - 1, conv.channels()]);
        self.defer(batch, layer, &[x], || RecurrentOp::Conv(conv.clone()));
        self.run("conv", &[Some(x)], || {
            if !conv.is_gated {
                return self.backend.conv(x, conv, batch, layer);
            }
            let [before, after, x] = x.split([conv.channels(); 3]);
            self.backend.gated_conv(&x, [&before, &after], conv, batch, layer)
        })
    }

    pub fn ssm(
        &self,
        xbc: &HiddenStates,
        dt: &HiddenStates,
        ssm: &Ssm,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        self.expect("ssm", xbc, batch.token_count(), ssm.heads * ssm.head_dim + 2 * ssm.groups * ssm.state_dim);
        self.expect("ssm", dt, batch.token_count(), ssm.heads);
        assert!(ssm.heads.is_multiple_of(ssm.groups), "ssm: {} heads cannot share {} groups", ssm.heads, ssm.groups);
        batch.cache.expect_matrices("ssm", layer, [ssm.heads, ssm.head_dim, ssm.state_dim]);
        self.defer(batch, layer, &[xbc, dt], || RecurrentOp::Ssm(ssm.clone()));
        self.run("ssm", &[Some(xbc), Some(dt)], || self.backend.ssm(xbc, dt, ssm, batch, layer))
    }

    pub fn selective_scan(
        &self,
        inputs: [&HiddenStates; 3],
        scan: &SelectiveScan,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        let [_, channels, state_dim] = scan.matrices();
        for (input, width) in inputs.into_iter().zip([channels, channels, 2 * state_dim]) {
            self.expect("selective_scan", input, batch.token_count(), width);
        }
        assert_eq!(scan.skip.size(), channels, "selective_scan: each channel needs a skip");
        batch.cache.expect_matrices("selective_scan", layer, scan.matrices());
        self.defer(batch, layer, &inputs, || RecurrentOp::SelectiveScan(scan.clone()));
        self.run("selective_scan", &inputs.map(Some), || self.backend.selective_scan(inputs, scan, batch, layer))
    }

    pub fn gated_delta(
        &self,
        qkv: &HiddenStates,
        dt_beta: &HiddenStates,
        delta: &GatedDelta,
        batch: &mut Batch<'_>,
        layer: usize,
    ) -> HiddenStates {
        let GatedDelta { key_heads, value_heads, key_dim, value_dim, .. } = *delta;
        self.expect("gated_delta", qkv, batch.token_count(), 2 * key_heads * key_dim + value_heads * value_dim);
        self.expect("gated_delta", dt_beta, batch.token_count(), 2 * value_heads);
        assert!(value_heads.is_multiple_of(key_heads), "gated_delta: {value_heads} heads cannot share {key_heads}");
        batch.cache.expect_matrices("gated_delta", layer, [value_heads, value_dim, key_dim]);
        self.defer(batch, layer, &[qkv, dt_beta], || RecurrentOp::GatedDelta(delta.clone()));
        let inputs = [Some(qkv), Some(dt_beta)];
        self.run("gated_delta", &inputs, || self.backend.gated_delta(qkv, dt_beta, delta, batch, layer))
    }

    pub fn route(&self, logits: &HiddenStates, router: &Router) -> Routing {
        let experts = logits.width();
        expect_as("route", logits, logits.count(), router.bias.as_ref().map_or(experts, Array::size), Dtype::F32);
        if let Some(scales) = &router.expert_scales {
            assert_eq!(scales.size(), experts, "route: each expert needs a scale");
        }
        let eligible = router.groups.map_or(experts, |groups| {
            let size = experts / groups.count;
            assert!(size * groups.count == experts && groups.kept <= groups.count && groups.ranked_by <= size);
            size * groups.kept
        });
        assert!((1..=eligible).contains(&router.top_k), "route: cannot choose {} of {eligible}", router.top_k);
        let routing = self.trace.timed_op("route", || self.backend.route(logits, router));
        self.record("route", &[logits.backing().0], &routing.experts);
        let Some(tap) = &*self.router_tap.borrow() else { return routing };
        let Some(recorded) = tap.visit(&logits.to_array().to_vec(), experts) else { return routing };
        let pinned = self.backend.route(&HiddenStates::new(self.upload(&recorded, &[logits.count(), experts])), router);
        tap.count_flips(&routing, &pinned);
        pinned
    }

    pub fn experts<'a>(
        &self,
        x: &HiddenStates,
        weights: &Array,
        waves: Waves<'_>,
        experts: &Experts,
        scale: f32,
        residual: impl Into<Option<&'a HiddenStates>>,
    ) -> HiddenStates {
        let Experts { gate_up, down, .. } = experts;
        self.expect("experts", x, weights.dim(0), gate_up.inputs());
        let residual = residual.into();
        if let Some(residual) = residual {
            self.expect("experts", residual, x.count(), down.rows());
        }
        let waves =
            &mut waves.inspect(|wave| assert_eq!(wave.shape(), weights.shape(), "experts: each needs a weight"));
        assert!(
            [down.columns(), 2 * down.columns()].contains(&gate_up.outputs()),
            "experts: the projections do not meet"
        );
        for (bias, width) in experts.biases.iter().flatten().zip([gate_up.outputs(), down.rows()]) {
            assert_eq!([bias.count(), bias.rows(), bias.columns()], [down.count(), 1, width], "experts: wrong bias");
            assert_eq!(bias.arrays()[0].dtype(), self.dtype(), "experts: a bias is not in the model's precision");
        }
        assert!(gate_up.parts.iter().all(|part| part.count() == down.count()), "experts: the stacks differ");
        experts.lora[0].check(x, [down.count(), gate_up.outputs(), x.width()]);
        experts.lora[1].check(x, [down.count(), down.rows(), down.columns()]);
        let mut output =
            self.trace.timed_op("experts", || self.backend.experts(x, weights, waves, experts, scale, residual));
        output.adapters.clone_from(&x.adapters);
        let inputs: Vec<_> = [x.backing().0, weights].into_iter().chain(residual.map(|it| it.backing().0)).collect();
        self.record("experts", &inputs, output.backing().0);
        output
    }

    pub fn sample(&self, logits: &HiddenStates, row_params: &[SamplingParams<'_>]) -> Array {
        expect_as("sample", logits, row_params.len(), logits.width(), Dtype::F32);
        let mut adjustments = row_params.iter().flat_map(|params| &params.adjustments);
        assert!(
            adjustments.all(|it| (it.token as usize) < logits.width()),
            "sample: a token is outside the vocabulary"
        );
        self.backend.sample(logits, row_params)
    }

    pub fn logprobs(&self, logits: &HiddenStates, targets: &Array, top: usize) -> Array {
        expect_as("logprobs", logits, targets.size(), logits.width(), Dtype::F32);
        assert!(
            targets.dtype() == Dtype::U32 && top <= logits.width(),
            "logprobs: wrong targets, or too many asked for"
        );
        self.backend.logprobs(logits, targets, top)
    }

    pub(crate) fn expect(&self, op: &str, input: &HiddenStates, count: usize, width: usize) {
        expect_as(op, input, count, width, self.activation_dtype());
    }

    pub(crate) fn run(
        &self,
        name: &'static str,
        inputs: &[Option<&HiddenStates>],
        op: impl FnOnce() -> HiddenStates,
    ) -> HiddenStates {
        let mut output = self.trace.timed_op(name, op);
        output.adapters = inputs.iter().flatten().next().and_then(|input| input.adapters.clone());
        if self.trace.is_on() {
            let inputs: Vec<_> = inputs.iter().flatten().map(|input| input.backing().0).collect();
            self.record(name, &inputs, output.backing().0);
        }
        output
    }

    fn record(&self, name: &str, inputs: &[&Array], output: &Array) {
        if self.form() == Form::Tuned {
            self.trace.record_tuned(name, inputs, output);
        }
    }
}

fn expect_tokens(batch: &Batch<'_>, vocab_size: usize) {
    let sampled = batch.last_sampled.as_ref().map_or(0, Array::size);
    assert_eq!(batch.tokens.len(), batch.token_count(), "embed: each token needs a position");
    for token in &batch.tokens {
        match *token {
            Token::Id(id) => assert!((id as usize) < vocab_size, "embed: token {id} is outside the vocabulary"),
            Token::Sampled(row) => assert!(row < sampled, "embed: the last step sampled no token {row}"),
        }
    }
}

fn expect_as(op: &str, input: &HiddenStates, count: usize, width: usize, dtype: Dtype) {
    let got = (input.dtype(), input.count(), input.width());
    let expected = (dtype, count, width);
    assert!(got == expected, "{op}: expected {expected:?} as type, tokens and width, but got {got:?}");
}

pub(crate) fn expect_norm(op: &str, norm: &Norm, width: usize) {
    let fits = width.is_multiple_of(norm.span) && [norm.span, width].contains(&norm.weight.size());
    assert!(fits, "{op}: {norm:?} does not fit {width} columns");
}
