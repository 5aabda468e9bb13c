fn main() -> gpuferry::Result<()> {
    let gpu = gpuferry::Device::cpu()?;
    let stream = gpu.stream()?;
    let mut kept = Vec::new();
    gpuferry::Pipeline::new(&gpu)
        .input(&[1u8])
        .run(|chunk| Ok(kept.push(chunk.input::<u8>(0)?)))?;
    assert_eq!(stream.download(kept[0])?, [1]);
    Ok(())
}
