use strata_core::{Attention, Builder, DType, Dim, Error, Result, RopeStyle, Tensor, Value, dims};

fn floats(g: &Builder, shape: Vec<Dim>) -> Value {
    g.input(&format!("{shape:?}"), DType::F32, shape).unwrap()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(cause), "{message}");
}

#[test]
fn an_error_names_the_node_and_the_shapes() {
    let g = Builder::new();
    let x = floats(&g, dims!["tokens", 768]);
    let w = floats(&g, dims![3072, 1024]);
    let _scopes = [g.scope("block"), g.scope("3")];
    let error = g.matmul(x, w).unwrap_err();
    assert!(matches!(&error, Error::Node { node, .. } if node == "block.3.matmul"));
    let needs = "needs [tokens, 768] x [N, 768], found [tokens, 768] and [3072, 1024]";
    assert_refused::<()>(Err(error), needs);
}

#[test]
fn shapes_that_do_not_suit_an_op_are_refused() {
    let g = Builder::new();
    let x = floats(&g, dims!["tokens", 6]);
    let row = floats(&g, dims![5]);
    assert_refused(g.add(x, row), "shapes that broadcast");
    assert_refused(g.add(x, floats(&g, dims!["other", 6])), "shapes that broadcast");
    assert_refused(g.rms_norm(x, row, 1e-5), "[.., N] and [N]");
    assert_refused(g.reshape(x, dims!["tokens", 7]), "as many elements");
    assert_refused(g.reshape(x, dims![6]), "as many elements");
    assert_refused(g.transpose(x, &[1, 1]), "each axis once");
    assert_refused(g.slice(x, 1, 4..7), "within a fixed axis 1");
    assert_refused(g.slice(x, 0, 0..2), "within a fixed axis 0");
    assert_refused(g.concat(x, floats(&g, dims!["more", 6]), 1), "differ only in axis 1");
    assert_refused(g.narrow(x, 1, 4.into(), 3.into()), "3 entries from 4");
    assert_refused(g.expand(x, dims!["tokens", 12]), "broadcasts to [tokens, 12]");
    assert_refused(g.batch_matmul(x, x), "[.., M, K] x [.., K, N]");
    let image = floats(&g, dims!["tokens", 2, 5, 6]);
    let window = strata_core::Window::new([3, 3]);
    let w = floats(&g, dims![3, 3, 6, 4]);
    assert_refused(g.conv(image, w, window, 1), "as large as the window");
    assert_refused(g.conv(image, w, window, 2), "2 groups");
    assert_refused(g.batch_attention([image; 3], None, 1.0), "divide by 4");

    let q = floats(&g, dims!["tokens", 3, 8]);
    let k = floats(&g, dims!["tokens", 2, 8]);
    assert_refused(g.rope(q, floats(&g, dims!["tokens", 2, 5]), RopeStyle::Halves), "2 * F <= D");
    let settings = |window| Attention::new(1.0).with_window(window);
    assert_refused(g.attention([q, k, k], true, settings(None)), "KV divides H");
    assert_refused(g.attention([q, q, q], true, settings(Some(0))), "a window of 1 or more");
    assert_refused(g.attention([q, q, q], false, settings(Some(2))), "a causal mask");
}

#[test]
fn ids_floats_and_state_do_not_mix() {
    let g = Builder::new();
    let x = floats(&g, dims!["tokens", 4]);
    let ids = g.iota("tokens").unwrap();
    let state = g.state("cache", DType::F16, &[8, 4]).unwrap();
    assert_refused(g.add(x, ids), "needs floats");
    assert_refused(g.gather(x, x), "needs u32 ids");
    assert_refused(g.add(state, state), "state, which gather reads");
    assert_refused(g.scatter(x, x, ids), "needs state");
    assert_refused(g.output("cache", state), "state cannot be an output");
}

#[test]
fn state_cannot_be_read_as_it_was_before_a_scatter() {
    let g = Builder::new();
    let x = floats(&g, dims!["tokens", 4]);
    let ids = g.iota("tokens").unwrap();
    let before = g.state("cache", DType::F32, &[8, 4]).unwrap();
    let after = g.scatter(before, x, ids).unwrap();
    assert_refused(g.gather(before, ids), "reads \"cache\" as it was before a scatter");
    assert!(g.gather(after, ids).is_ok());
}

#[test]
fn bad_declarations_are_refused() {
    let g = Builder::new();
    let x = g.input("x", DType::F32, dims![2]).unwrap();
    assert_refused(g.input("x", DType::F32, dims![2]), "already an input");
    assert_refused(g.input("y", DType::F16, dims![2]), "f32 or u32");
    assert_refused(g.input("y", DType::F32, dims![2, 0]), "is empty");
    assert_refused(g.input("y", DType::F32, dims![usize::MAX, 2]), "more than 2^40");
    assert_refused(g.state("s", DType::F16, &[4, 3]), "an even last axis");
    assert_refused(g.state("s", DType::Int8, &[4, 48]), "divides by 32");
    let rounded = g.state("r", DType::Int8, &[4, 32]);
    let ids = g.input("i", DType::U32, dims![2]);
    assert_refused(g.gather(rounded.unwrap(), ids.unwrap()), "\"r\" is int8");
    assert_refused(Tensor::new(DType::Q8_0, &[33], vec![0_u8; 34]), "not whole blocks");
    assert_refused(Tensor::from_f32(&[3], vec![0.0; 2]), "needs 12 bytes, found 8");
    g.output("y", x).unwrap();
    assert_refused(g.output("y", x), "already an output");
    assert_refused(Builder::new().softmax(x), "from another builder");
}
