// Continues a prompt of token ids: decode_c FOLDER|PRESET ID...
#include <everkernel/everkernel.h>

#include <stdio.h>
#include <stdlib.h>

int main(int argc, char** argv) {
  if (argc < 3) {
    fputs("Usage: decode_c FOLDER|PRESET ID...\n", stderr);
    return 2;
  }
  int32_t prompt[argc - 2], token;
  for (int i = 2; i < argc; ++i) prompt[i - 2] = atoi(argv[i]);

  const EverkernelRequestOptions options = {.size = sizeof options, .max_tokens = 16, .temperature = 0.7F, .seed = 1};
  EverkernelRuntime* runtime = NULL;
  EverkernelModel* model = NULL;
  EverkernelDecoder* decoder = NULL;
  EverkernelRequest* request = NULL;
  EverkernelError* error = NULL;
  int failed = everkernel_runtime_create(NULL, &runtime, &error) ||  // The GPU if there is one.
               everkernel_model_load(runtime, argv[1], NULL, &model, &error) ||
               everkernel_decoder_create(model, NULL, &decoder, &error) ||
               everkernel_decoder_generate(decoder, prompt, argc - 2, &options, &request, &error);
  while (!failed && !(failed = everkernel_request_next(request, &token, &error)) && token >= 0) printf("%d\n", token);
  if (failed) fprintf(stderr, "%s\n", everkernel_error_text(error));

  void* handles[] = {runtime, model, decoder, request, error};
  for (int i = 0; i < 5; ++i) everkernel_release(handles[i]);
  return failed ? 1 : 0;
}
