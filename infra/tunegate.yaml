AWSTemplateFormatVersion: "2010-09-09"
Description: A private bucket, the role of SageMaker's jobs and endpoints, and the policy of whoever runs tunegate.

Parameters:
  SourceBucket:
    Description: Another bucket that holds training data or models, to be read only.
    Type: String
    Default: ""
  KmsKeyArn:
    Description: A key of your own for the bucket, and for aws.kms_key. Without one, S3 encrypts with its own.
    Type: String
    Default: ""
  HubTokenSecretArn:
    Description: The secret that aws.hub_token_secret names. To take in those of aws.secrets too, end it in a wildcard.
    Type: String
    Default: ""
  UseVpc:
    Description: Whether pipelines set aws.vpc.
    Type: String
    AllowedValues: ["true", "false"]
    Default: "false"

Conditions:
  HasSourceBucket: {"Fn::Not": [{"Fn::Equals": [{Ref: SourceBucket}, ""]}]}
  HasKey: {"Fn::Not": [{"Fn::Equals": [{Ref: KmsKeyArn}, ""]}]}
  HasSecret: {"Fn::Not": [{"Fn::Equals": [{Ref: HubTokenSecretArn}, ""]}]}
  HasVpc: {"Fn::Equals": [{Ref: UseVpc}, "true"]}

Resources:
  Bucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      # A pipeline file that names no bucket and no role uses this bucket and this stack's role, by their names.
      BucketName: {"Fn::Sub": "tunegate-${AWS::AccountId}-${AWS::Region}"}
      BucketEncryption:
        ServerSideEncryptionConfiguration:
        - BucketKeyEnabled: true
          ServerSideEncryptionByDefault:
            Fn::If: [HasKey, {SSEAlgorithm: "aws:kms", KMSMasterKeyID: {Ref: KmsKeyArn}}, {SSEAlgorithm: AES256}]
      PublicAccessBlockConfiguration:
        {BlockPublicAcls: true, BlockPublicPolicy: true, IgnorePublicAcls: true, RestrictPublicBuckets: true}
      OwnershipControls:
        Rules: [{ObjectOwnership: BucketOwnerEnforced}]
      LifecycleConfiguration:
        Rules:
        - {Status: Enabled, AbortIncompleteMultipartUpload: {DaysAfterInitiation: 2}}
        - {Status: Enabled, Prefix: tunegate-capture/, ExpirationInDays: 30}

  BucketPolicy:
    Type: AWS::S3::BucketPolicy
    Properties:
      Bucket: {Ref: Bucket}
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
        - Effect: Deny
          Principal: "*"
          Action: "s3:*"
          Resource: [{"Fn::Sub": "${Bucket.Arn}"}, {"Fn::Sub": "${Bucket.Arn}/*"}]
          Condition: {Bool: {"aws:SecureTransport": "false"}}

  ExecutionRole:
    Type: AWS::IAM::Role
    Properties:
      RoleName: {"Fn::Sub": "tunegate-execution-${AWS::Region}"}
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
        - {Effect: Allow, Principal: {Service: sagemaker.amazonaws.com}, Action: "sts:AssumeRole"}
      Policies:
      - PolicyName: jobs-and-endpoints
        PolicyDocument:
          Version: "2012-10-17"
          Statement:
          - Effect: Allow
            Action: ["s3:ListBucket", "s3:GetObject"]
            Resource: [{"Fn::Sub": "${Bucket.Arn}"}, {"Fn::Sub": "${Bucket.Arn}/*"}]
          # A job cannot write the release history, or a model that was uploaded for serving.
          - Effect: Allow
            Action: ["s3:PutObject", "s3:AbortMultipartUpload"]
            Resource: [{"Fn::Sub": "${Bucket.Arn}/*tunegate/*/jobs/*"}, {"Fn::Sub": "${Bucket.Arn}/*tunegate-capture/*"}]
          - Effect: Allow
            Action: ["s3:PutObject", "s3:AbortMultipartUpload", "s3:DeleteObject"]
            Resource: {"Fn::Sub": "${Bucket.Arn}/*tunegate/*/checkpoints/*"}
          - Effect: Allow
            Action: ["ecr:BatchCheckLayerAvailability", "ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer"]
            Resource: {"Fn::Sub": "arn:${AWS::Partition}:ecr:${AWS::Region}:*:repository/*"}
          - Effect: Allow
            Action: ["logs:CreateLogGroup", "logs:CreateLogStream", "logs:DescribeLogStreams", "logs:PutLogEvents"]
            Resource: {"Fn::Sub": "arn:${AWS::Partition}:logs:${AWS::Region}:${AWS::AccountId}:log-group:/aws/sagemaker/*"}
          - Effect: Allow
            Action: ["ecr:GetAuthorizationToken", "cloudwatch:PutMetricData", "cloudwatch:DescribeAlarms"]
            Resource: "*"
          - Fn::If:
            - HasSourceBucket
            - Effect: Allow
              Action: ["s3:ListBucket", "s3:GetObject"]
              Resource:
              - {"Fn::Sub": "arn:${AWS::Partition}:s3:::${SourceBucket}"}
              - {"Fn::Sub": "arn:${AWS::Partition}:s3:::${SourceBucket}/*"}
            - {Ref: "AWS::NoValue"}
          - Fn::If:
            - HasKey
            - Effect: Allow
              Action: ["kms:Encrypt", "kms:Decrypt", "kms:GenerateDataKey", "kms:DescribeKey", "kms:CreateGrant"]
              Resource: {Ref: KmsKeyArn}
            - {Ref: "AWS::NoValue"}
          - Fn::If:
            - HasSecret
            - {Effect: Allow, Action: "secretsmanager:GetSecretValue", Resource: {Ref: HubTokenSecretArn}}
            - {Ref: "AWS::NoValue"}
          - Fn::If:
            - HasVpc
            - Effect: Allow
              Action:
              - ec2:CreateNetworkInterface
              - ec2:CreateNetworkInterfacePermission
              - ec2:DeleteNetworkInterface
              - ec2:DeleteNetworkInterfacePermission
              - ec2:DescribeDhcpOptions
              - ec2:DescribeNetworkInterfaces
              - ec2:DescribeSecurityGroups
              - ec2:DescribeSubnets
              - ec2:DescribeVpcs
              Resource: "*"
            - {Ref: "AWS::NoValue"}

  WorkerPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: For the user or the Prefect worker that runs tunegate.
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
        - Effect: Allow
          Action: ["s3:ListBucket", "s3:ListBucketMultipartUploads", "s3:GetObject", "s3:PutObject", "s3:AbortMultipartUpload"]
          Resource: [{"Fn::Sub": "${Bucket.Arn}"}, {"Fn::Sub": "${Bucket.Arn}/*"}]
        - Effect: Allow
          Action: "s3:DeleteObject"
          Resource: [{"Fn::Sub": "${Bucket.Arn}/*tunegate/*"}, {"Fn::Sub": "${Bucket.Arn}/*tunegate-capture/*"}]
        # Tags may be added only while creating a resource. Otherwise any resource could be tagged and then deleted.
        - Effect: Allow
          Action: "sagemaker:AddTags"
          Resource: {"Fn::Sub": "arn:${AWS::Partition}:sagemaker:${AWS::Region}:${AWS::AccountId}:*"}
          Condition: {"Null": {"sagemaker:TaggingAction": "false"}}
        - Effect: Allow
          Action:
          - sagemaker:CreateEndpoint
          - sagemaker:CreateEndpointConfig
          - sagemaker:CreateInferenceComponent
          - sagemaker:CreateModel
          - sagemaker:CreateModelPackageGroup
          - sagemaker:CreateTrainingJob
          Resource: {"Fn::Sub": "arn:${AWS::Partition}:sagemaker:${AWS::Region}:${AWS::AccountId}:*"}
          Condition: {"Null": {"aws:RequestTag/tunegate:pipeline": "false"}}
        - Effect: Allow
          Action:
          - sagemaker:DeleteEndpoint
          - sagemaker:DeleteEndpointConfig
          - sagemaker:DeleteInferenceComponent
          - sagemaker:DeleteModel
          - sagemaker:InvokeEndpoint
          - sagemaker:StopTrainingJob
          - sagemaker:UpdateEndpoint
          - sagemaker:UpdateEndpointWeightsAndCapacities
          - sagemaker:UpdateInferenceComponent
          - sagemaker:UpdateInferenceComponentRuntimeConfig
          Resource: {"Fn::Sub": "arn:${AWS::Partition}:sagemaker:${AWS::Region}:${AWS::AccountId}:*"}
          Condition: {"Null": {"aws:ResourceTag/tunegate:pipeline": "false"}}
        # A version of a package takes no tags.
        - Effect: Allow
          Action: ["sagemaker:CreateModelPackage", "sagemaker:UpdateModelPackage"]
          Resource: {"Fn::Sub": "arn:${AWS::Partition}:sagemaker:${AWS::Region}:${AWS::AccountId}:model-package*"}
        # A package has no role, so SageMaker looks its image up with the caller's rights.
        - Effect: Allow
          Action: ["ecr:BatchCheckLayerAvailability", "ecr:BatchGetImage", "ecr:DescribeImages", "ecr:GetDownloadUrlForLayer"]
          Resource: {"Fn::Sub": "arn:${AWS::Partition}:ecr:${AWS::Region}:*:repository/*"}
        - Effect: Allow
          Action: "iam:PassRole"
          Resource: {"Fn::Sub": "${ExecutionRole.Arn}"}
          Condition: {StringEquals: {"iam:PassedToService": sagemaker.amazonaws.com}}
        - Effect: Allow
          Action: "iam:GetRole"
          Resource: {"Fn::Sub": "${ExecutionRole.Arn}"}
        - Effect: Allow
          Action: ["logs:DescribeLogStreams", "logs:GetLogEvents"]
          Resource: {"Fn::Sub": "arn:${AWS::Partition}:logs:${AWS::Region}:${AWS::AccountId}:log-group:/aws/sagemaker/*"}
        # These actions only read. The quota check and `diagnose` also look at resources that tunegate did not create.
        - Effect: Allow
          Action:
          - application-autoscaling:DescribeScalingPolicies
          - cloudwatch:DescribeAlarms
          - ec2:DescribeSubnets
          - pricing:GetProducts
          - sagemaker:DescribeEndpoint
          - sagemaker:DescribeEndpointConfig
          - sagemaker:DescribeInferenceComponent
          - sagemaker:DescribeModel
          - sagemaker:DescribeModelPackageGroup
          - sagemaker:DescribeTrainingJob
          - sagemaker:ListEndpointConfigs
          - sagemaker:ListEndpoints
          - sagemaker:ListModelPackages
          - sagemaker:ListModels
          - sagemaker:ListTags
          - sagemaker:ListTrainingJobs
          - servicequotas:ListServiceQuotas
          Resource: "*"
        # Autoscaling creates its own alarms, and a service-linked role the first time that it is used.
        - Effect: Allow
          Action:
          - application-autoscaling:DeregisterScalableTarget
          - application-autoscaling:PutScalingPolicy
          - application-autoscaling:RegisterScalableTarget
          Resource: "*"
          Condition: {StringEqualsIfExists: {"application-autoscaling:service-namespace": sagemaker}}
        - Effect: Allow
          Action: ["cloudwatch:PutMetricAlarm", "cloudwatch:DeleteAlarms"]
          Resource:
          - {"Fn::Sub": "arn:${AWS::Partition}:cloudwatch:${AWS::Region}:${AWS::AccountId}:alarm:TargetTracking-endpoint/*"}
          - {"Fn::Sub": "arn:${AWS::Partition}:cloudwatch:${AWS::Region}:${AWS::AccountId}:alarm:TargetTracking-inference-component/*"}
          - {"Fn::Sub": "arn:${AWS::Partition}:cloudwatch:${AWS::Region}:${AWS::AccountId}:alarm:tunegate-wake-*"}
        # Autoscaling first tries these with the caller's rights, in calls that name no resource and change nothing.
        - Effect: Allow
          Action:
          - cloudwatch:DeleteAlarms
          - cloudwatch:PutMetricAlarm
          - sagemaker:UpdateEndpointWeightsAndCapacities
          - sagemaker:UpdateInferenceComponentRuntimeConfig
          Resource: "*"
          Condition: {StringEquals: {"aws:CalledViaLast": application-autoscaling.amazonaws.com}}
        - Effect: Allow
          Action: "iam:CreateServiceLinkedRole"
          Resource: "*"
          Condition: {StringEquals: {"iam:AWSServiceName": sagemaker.application-autoscaling.amazonaws.com}}
        - Fn::If:
          - HasSourceBucket
          - Effect: Allow
            Action: ["s3:ListBucket", "s3:GetObject"]
            Resource:
            - {"Fn::Sub": "arn:${AWS::Partition}:s3:::${SourceBucket}"}
            - {"Fn::Sub": "arn:${AWS::Partition}:s3:::${SourceBucket}/*"}
          - {Ref: "AWS::NoValue"}
        - Fn::If:
          - HasKey
          - Effect: Allow
            Action: ["kms:Decrypt", "kms:GenerateDataKey", "kms:DescribeKey", "kms:CreateGrant"]
            Resource: {Ref: KmsKeyArn}
          - {Ref: "AWS::NoValue"}
        - Fn::If:
          - HasSecret
          - {Effect: Allow, Action: "secretsmanager:DescribeSecret", Resource: {Ref: HubTokenSecretArn}}
          - {Ref: "AWS::NoValue"}

Outputs:
  Bucket:
    Value: {Ref: Bucket}
  ExecutionRole:
    Value: {"Fn::GetAtt": [ExecutionRole, Arn]}
  WorkerPolicy:
    Description: Attach this to whoever runs tunegate.
    Value: {Ref: WorkerPolicy}
