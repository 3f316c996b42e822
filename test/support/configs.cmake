# The configs that the suite runs, which cover the axes pairwise. `rows` is the tile's on every target; a config
# that leaves it automatic compiles a kernel for each choice. The last three are the AMD tiles', with 0 for automatic;
# where they name stages, Hopper gets its fewest. A cache that the library does not ship is the type mla::test::<cache> of
# test/formats/<cache>.hpp. ANY_MASK turns on the sliding window and shards of any interleave. A format after a +
# is that of a second cache, which only the TwoCaches tests fill.
set(fields
   NAME         QUERY        CACHE        OUTPUT PAGING          LATENT ROPE HEADS   PAGE_SIZE SPLITS    PRECISION LOGIT_CAP ANY_MASK ROWS      TOKENS WAVES STAGES)
set(configs
  "bf16_list    bf16         bf16         bf16   page_list       512    64   dynamic dynamic   dynamic   accurate  false     false    automatic 0      0     0"
  "fn_table     bf16         fp8_e4m3fn   bf16   block_table     512    64   dynamic dynamic   dynamic   accurate  false     false    automatic 0      0     0"
  "fnuz_list    bf16         fp8_e4m3fnuz bf16   page_list       512    64   16      1         automatic accurate  false     false    16        0      0     0"
  "fp16_table   fp16         fp16         fp16   block_table     512    0    dynamic 64        dynamic   accurate  false     false    32        32     0     3"
  "fnuz_q_list  fp8_e4m3fnuz fp8_e4m3fnuz bf16   page_list       512    64   dynamic dynamic   dynamic   accurate  false     false    32        0      8     1"
  "fn_q_fast    fp8_e4m3fn   fp8_e4m3fn   bf16   block_table     512    64   16      dynamic   4         fast      false     false    16        0      0     0"
  "mxfp4_list   bf16         mxfp4        bf16   page_list       512    64   dynamic dynamic   dynamic   accurate  false     false    16        0      0     0"
  "v32_sparse   bf16        ds_v32+ds_v32 bf16   top_k           512    64   dynamic 64        dynamic   accurate  false     false    16        0      0     0"
  "v32_wide     bf16         ds_v32       bf16   top_k           512    64   dynamic 64        dynamic   accurate  false     false    64        0      0     0"
  "bf16_sparse  bf16         bf16         bf16   top_k           256    64   dynamic dynamic   dynamic   accurate  true      false    64        0      0     0"
  "fnuz_sparse  fp16         fp8_e4m3fnuz fp16   top_k           256    32   20      dynamic   1         accurate  false     false    32        0      0     0"
  "mxfp4_table  fp16         mxfp4        fp16   block_table     256    32   dynamic 16        dynamic   accurate  true      false    64        0      0     0"
  "v32_list     fp16         ds_v32       fp16   page_list       512    64   40      dynamic   dynamic   accurate  false     false    64        0      0     0"
  "fn_fast      bf16         fp8_e4m3fn   bf16   page_list       512    0    dynamic dynamic   dynamic   fast      true      false    64        0      0     0"
  "fn_q_bf16    fp8_e4m3fn   bf16         fp16   block_table     256    64   5       3         dynamic   accurate  false     false    16        32     0     4"
  "int8_list    bf16         int8         bf16   page_list       512    64   dynamic dynamic   dynamic   accurate  false     false    16        0      0     0"
  "token_table  bf16         token_fp8    bf16   block_table     512    64   dynamic dynamic   dynamic   accurate  false     false    64        0      0     0"
  "v4_positions bf16         ds_v4        bf16   top_k_positions 512    0    dynamic dynamic   dynamic   accurate  false     false    16        0      0     0"
  "v4_both      bf16     ds_v4_fnuz+ds_v4 bf16   top_k           512    0    dynamic dynamic   dynamic   accurate  false     false    16        0      0     0"
  "v41_sparse   bf16    ds_v41+ds_v41_fp4 fp32   top_k           512    0    dynamic dynamic   dynamic   accurate  false     false    64        0      0     0"
  "v41_fp4      bf16         ds_v41_fp4   bf16   block_table     512    0    dynamic dynamic   dynamic   accurate  false     true     16        0      0     0"
  "window_list  bf16         bf16         fp32   page_list       256    64   dynamic dynamic   dynamic   accurate  false     true     64        0      0     0")

# On an H100 most test problems get a small tile, so the commonest configs run there again with each large one. The last eight
# take paths that only Hopper has. These are built for CUDA alone, unless they are asked for by name.
set(hopper_configs
  "bf16_32      bf16         bf16         bf16   block_table     512    64   dynamic dynamic   dynamic   accurate  false     false    32        0      0     0"
  "bf16_64      bf16         bf16         bf16   block_table     512    64   dynamic dynamic   dynamic   accurate  false     false    64        0      0     0"
  "fn_32        bf16         fp8_e4m3fn   bf16   page_list       512    64   dynamic dynamic   dynamic   accurate  false     false    32        0      0     0"
  "fn_64        bf16         fp8_e4m3fn   bf16   page_list       512    64   dynamic dynamic   dynamic   accurate  false     false    64        0      0     0"
  "fp16_q_fn    fp16         fp8_e4m3fn   fp16   block_table     512    64   dynamic dynamic   dynamic   accurate  false     false    16        0      0     0"
  "fn_fast_32   bf16         fp8_e4m3fn   bf16   block_table     512    64   dynamic dynamic   dynamic   fast      false     false    32        0      0     0"
  "fn_q_fast_64 fp8_e4m3fn   fp8_e4m3fn   bf16   page_list       512    64   dynamic dynamic   dynamic   fast      false     false    64        0      0     0"
  "fn_fast_256  fp8_e4m3fn   fp8_e4m3fn   bf16   top_k           256    32   dynamic dynamic   dynamic   fast      false     false    32        0      0     0"
  "v4_fnuz_32   bf16         ds_v4_fnuz   bf16   top_k           512    0    dynamic dynamic   dynamic   accurate  false     false    32        0      0     0"
  "v4_auto      bf16          ds_v4+ds_v4 bf16   top_k           512    0    dynamic dynamic   dynamic   accurate  false     false    automatic 0      0     0"
  "v41_table_64 fp8_e4m3fn   ds_v41       bf16   block_table     512    0    dynamic dynamic   dynamic   accurate  true      false    64        0      0     0"
  "positions_64 bf16         bf16         fp32   top_k_positions 512    64   dynamic dynamic   dynamic   accurate  false     false    64        0      0     0")
